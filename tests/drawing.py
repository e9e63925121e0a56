"""Random problems for tests on several ranks."""

from hypothesis import Phase, given, settings


def draw(problems, count):
    """Drawn once, here, because all ranks must try the same ones in the same order."""
    drawn = []

    @settings(max_examples=count, derandomize=True, database=None, phases=[Phase.generate])
    @given(problems)
    def collect(problem):
        drawn.append(problem)

    collect()
    return drawn
