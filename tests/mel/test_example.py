from examples import train_mel


def test_the_example_learns_which_tone_each_caption_means():
    before, after, peaks = train_mel.main([])
    assert after < before / 20
    learned, real = zip(*peaks.values(), strict=True)
    assert learned == real
    assert len(set(real)) == 3
