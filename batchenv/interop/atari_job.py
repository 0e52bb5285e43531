"""The words of a job for the kernel of ``CompiledScreens``."""

BEFORE, LAST = 0, 1  # the two screens
# The words of the kernel's job. The first two are its result and its exception.
(
    TASK, HEIGHT, WIDTH, CHANNELS, SIDE, HAS_BEFORE, HAS_NEW_LAST, MERGES_ALL, FRAME,
    SCREEN, SCREENS, PALETTE, IS_KNOWN, CHANGES, MERGED, NARROWED, SUMS, TOUCHED,
    COLUMN_STARTS, COLUMN_WEIGHTS, COLUMN_TAPS, LINE_STARTS, LINE_WEIGHTS, LINE_TAPS, PAIRS,
) = range(2, (JOB_WORDS := 27))  # fmt: skip
DRAW = 2  # a task, as reading BEFORE or LAST is
