import random

from streamkit.tables import values


def test_digits_read_all_at_once_are_what_is_read_one_by_one():
    rng = random.Random(0)
    pieces = ["0", "1", "7", "9", "42", "999999999", "-", ".", "/", ":", "", "٣"]
    quick = 0
    for _ in range(2000):
        some = pieces[: rng.choice([6, len(pieces)])]
        cells = ["".join(rng.choices(some, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 4))]
        numbers, expected = values.to_numbers(cells, ","), values._parsed(cells, ",")
        assert repr(numbers) == repr(expected), cells
        quick += values._plain_counts(values.Names.of(cells)) is not None
    assert quick > 500
