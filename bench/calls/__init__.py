"""Every public function, through each way of calling it: `python -m bench.calls`."""

from bench.calls import classifiers, densities, error_rates, parameters, textbook

CALLS = densities.CALLS | parameters.CALLS | classifiers.CALLS | textbook.CALLS | error_rates.CALLS
