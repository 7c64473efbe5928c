"""Random programs that change parts of shared variables, compared with NumPy's own assignments over several calls.

A program is built twice from one seed: on variables, and at each call on arrays. Its numbers are small integers, so
that every order of summing is exact.
"""

import random

import numpy as np

import symcl
import symcl.tensor as T

_CALLS = 4
_SHAPES = [(24, 8), (31, 19), (16, 33), (40, 3), (64, 1)]


def _changed(x, key, values, add):
    if not isinstance(x, np.ndarray):
        return (T.inc_subtensor if add else T.set_subtensor)(x[key], values)
    x = x.copy()
    if add:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


class _Program:
    """Versions of two tables, each made from earlier ones. Some become updates and some outputs."""

    def __init__(self, seed, tables, many, one):
        self.random, self.many, self.one = random.Random(seed), many, one
        self.shape = shape_of(seed)
        self.versions, latest = list(tables), list(tables)
        for _ in range(self.random.randint(1, 6)):
            which = self.random.random() < 0.3
            base = latest[which] if self.random.random() < 0.85 else self._any()
            latest[which] = self.random.choice([self._write] * 5 + [self._through_view, self._loop, self._whole])(base)
            self.versions.append(latest[which])
        self.updates = latest[::-1] if self.random.random() < 0.1 else latest
        self.outputs = [self._output() for _ in range(self.random.randint(0, 2))]

    def _any(self):
        return self.random.choice(self.versions)

    def _keys(self):
        """Two keys that select regions of one shape."""
        (rows, columns), pick, many, one = self.shape, self.random.randrange, self.many, self.one
        height, width = pick(1, 4), pick(1, columns + 1)
        blocks = [(pick(rows - 2 * height), pick(columns - width + 1), pick(1, 3)) for _ in range(2)]
        computed = (abs(self._any()[0, 0]) % rows).astype("int64")  # so that a check may need an update
        options = [
            [(slice(top, top + height * step, step), slice(left, left + width)) for top, left, step in blocks],
            [many, many[::-1]],
            [(many, many % columns), (many[::-1], pick(columns))],
            [one, one - 1],
            [computed, one],
            [slice(one, one + 2), slice(0, 2)],
            [(slice(None), one % columns), (slice(None), 0)],
        ]
        return self.random.choice(options)

    def _write(self, base):
        target, other = self._keys()
        values = self.random.choice([base[target], base[other], self._any()[target], self._any()[other]])
        return _changed(base, target, (values + 3) % 7, self.random.random() < 0.5)

    def _through_view(self, base):
        if self.random.random() < 0.5:
            return _changed(base.T, (slice(None), self.many), 2, True).T
        return _changed(base.reshape((-1,)), slice(5, 22), self._any().reshape((-1,))[3:20], False).reshape(self.shape)

    def _loop(self, base):
        fixed, add, back = self._any(), self.random.random() < 0.5, self.random.randrange(3)

        def step(row, state):
            return _changed(state, row, (state[row - back] + fixed[row]) % 5, add)

        if not isinstance(base, np.ndarray):
            return symcl.scan(step, self.many % 8, base)[0][-1]
        for row in self.many % 8:
            base = step(row, base)
        return base

    def _whole(self, base):
        return (base + self.random.choice([self._any(), self._any()[::-1], self._any().max()])) % 9

    def _output(self):
        x, y = self._any(), self._any()
        return self.random.choice([x, x.sum(0), x[self.one] + y.sum(0), x[self.many] - y[self.many], x.T @ y, x - y])


def shape_of(seed):
    return _SHAPES[seed % len(_SHAPES)]


def check_programs(seeds, device, mode=None):
    """One function for the programs of all the seeds, after calls that agreed with NumPy."""
    numbers, many, one = np.random.default_rng(seeds[0]), T.lvector(), T.lscalar()
    arrays = {seed: list(numbers.integers(0, 9, (2, *shape_of(seed))).astype("float32")) for seed in seeds}
    tables = {seed: [symcl.shared(x) for x in arrays[seed]] for seed in seeds}
    programs = [_Program(seed, tables[seed], many, one) for seed in seeds]
    updates = [pair for seed, program in zip(seeds, programs) for pair in zip(tables[seed], program.updates)]
    outputs = [y for program in programs for y in program.outputs]
    function = symcl.function([many, one], outputs, updates=updates, mode=mode, device=device, on_unused_input="ignore")
    held = []
    for call in range(_CALLS):
        arguments = numbers.integers(-3, 4, 6) * 4, int(numbers.integers(1, 12))
        if call == 2:  # from now on the variables' memory is on the device, and not only theirs
            held = [(tables[s][0].get_value(borrow=True, return_internal_type=True), arrays[s][0]) for s in seeds]
        results = iter(function(*arguments))
        for seed in seeds:
            expected = _Program(seed, arrays[seed], *arguments)
            arrays[seed] = expected.updates
            for wanted in expected.outputs:
                np.testing.assert_array_equal(next(results), wanted, f"seed {seed}, call {call}, an output")
            for table, wanted in zip(tables[seed], expected.updates):
                np.testing.assert_array_equal(table.get_value(), wanted, f"seed {seed}, call {call}, an update")
    for array, wanted in held:
        np.testing.assert_array_equal(np.asarray(array), wanted, "an array that was held")
    return function
