"""The layout and the span distribution as plain loops, written from their description."""


def sequence(codes, spans, config, mask_ids=None):
    shift = config.n_special if config.special_first else 0
    frames = [[int(code) + shift for code in frame] for frame in zip(*codes, strict=True)]
    rows = config.n_codebooks

    kept, position = [], 0
    for start, end in spans:
        kept.append(frames[position:start])
        position = end
    kept.append(frames[position:])
    kept[0] = [[config.sos] * rows, *kept[0]]
    kept[-1] = [*kept[-1], [config.eos] * rows]
    masked = [[*frames[start:end], [config.eog] * rows] for start, end in spans]

    ids = list(range(len(spans))) if mask_ids is None else list(mask_ids[: len(spans)])
    result = [[] for _ in range(rows)]
    for segment, mask in zip(kept + masked, [None, *ids, *ids], strict=True):
        for row, delay in enumerate(config.delays):
            if mask is not None:
                result[row].append(config.mts + mask)
            result[row] += [config.empty_token] * delay
            result[row] += [frame[row] for frame in segment]
            result[row] += [config.empty_token] * (max(config.delays) - delay)
    return result


def draw_spans(frames, config, rng):
    """For a clip that is long enough for max_n_spans."""
    if config.mask_sample_dist == "uniform":
        count = rng.integers(1, config.max_n_spans + 1)
    else:
        count = min(max(rng.poisson(float(config.mask_sample_dist[7:])), 1), config.max_n_spans)
    drawn = sorted(rng.choice(frames - config.mask_len_min, count, replace=False).tolist())
    spacing = config.min_gap + config.mask_len_min
    starts = [start for j, start in enumerate(drawn) if j == 0 or start - drawn[j - 1] >= spacing]
    cap = min(config.mask_len_max, int(config.max_mask_portion * frames / len(starts)))
    spans = []
    for j, start in enumerate(starts):
        room = frames - start if start == starts[-1] else starts[j + 1] - config.min_gap - start
        spans.append((start, start + int(rng.integers(config.mask_len_min, min(cap, room) + 1))))
    if config.tts_enhanced and rng.random() < 0.5:
        spans[-1] = (max(starts[-1], frames - cap), frames)
    return spans
