"""Bayes is optimal, for a die: where J can be minimised directly, and KL can be counted.

The chance p of a six is one of 41 values. Otherwise the die is as fair as it can be.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument("--weight", type=float, default=1.0)
args = parser.parse_args()

# Bayes' theorem, against a general optimiser that knows nothing but J.
faces, counts = np.arange(1, 7), np.array([3, 4, 2, 5, 4, 12])
chances = np.linspace(0.02, 0.82, 41)
dice = np.array([ib.maximum_entropy(faces == 6, p) for p in chances])
prior, misfit = stats.beta(2, 8).pdf(chances), -np.log(dice) @ counts
bayes = ib.discrete_update(prior, misfit, weight=args.weight)


def J(logits: np.ndarray) -> float:
    nu = special.softmax(logits)
    return ib.kl_divergence(nu, prior) + args.weight * nu @ misfit


search = optimize.minimize(J, np.zeros(len(chances)), method="BFGS", jac="3-point", tol=1e-9)
found = special.softmax(search.x)

# Why KL: a fair die shows the frequencies of a loaded one, in n throws, with a chance of about exp(-n KL).
fair, loaded = np.full(6, 1 / 6), ib.maximum_entropy(faces, 4.5)
throws = np.geomspace(10, 1e6, 16).astype(int)
tallies = np.diff(np.rint(throws[:, None] * np.cumsum([0, *loaded])))
rates = np.array(
    [-stats.multinomial.logpmf(tally, n, fair) / n for tally, n in zip(tallies, throws, strict=True)]
)
kl = ib.kl_divergence(loaded, fair)

figure = Figure(figsize=(11.2, 4.2), layout="constrained")
left, right = figure.subplots(1, 2)
left.plot(chances, prior / prior.sum(), color="grey", label="prior")
left.plot(chances, bayes.probabilities, label=f"Bayes: J = {bayes.minimum:.6f}")
left.plot(chances, found, "o", fillstyle="none", label=f"minimising J: J = {search.fun:.6f}")
left.set(
    xlabel="chance of a six", ylabel="probability", title=f"After {counts[5]} sixes in {counts.sum()} throws"
)
right.semilogx(throws, rates, "o-", label="-log(multinomial probability) / n")
right.axhline(kl, color="grey", linestyle="--", label=f"KL(loaded || fair) = {kl:.4f}")
right.set(xlabel="throws n", ylabel="nats", title="A fair die that looks loaded, with a mean of 4.5")
left.legend(), right.legend()

numbers = {
    "minimum": bayes.minimum,
    "numerical_minimum": search.fun,
    "largest_difference": np.abs(found - bayes.probabilities).max(),
    "kl": kl,
    "rate": rates[-1],
}
args.output.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output / "loaded_die.png", dpi=110)
(args.output / "loaded_die.json").write_text(json.dumps(numbers, indent=2) + "\n")
print(json.dumps(numbers, indent=2))
