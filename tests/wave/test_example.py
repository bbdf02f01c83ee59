from examples import train_vocoder


def test_the_example_learns():
    before, after = train_vocoder.main(["--steps", "30"])
    assert after < before / 2
