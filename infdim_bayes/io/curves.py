"""Pictures of traces, and of what depends on the weight."""

import numpy as np
from matplotlib.figure import Figure

from ..inference.mcmc import Chains
from ..inference.weight import WeightChoice, WeightPath

MOST_TRACES = 12


def draw(result: Chains | WeightPath | WeightChoice) -> Figure:
    if isinstance(result, Chains):
        return traces(result)
    return _path(result) if isinstance(result, WeightPath) else _choice(result)


def traces(chains: Chains) -> Figure:
    """ArviZ's trace plot of the misfit, and of the other numbers with the highest R-hat."""
    import arviz_plots
    from arviz_base import from_dict
    from matplotlib import pyplot

    entries = [(name, index) for name, rhat in chains.rhat.items() for index in np.ndindex(rhat.shape)]
    order = np.argsort(
        [-np.inf if name == "misfit" else -float(chains.rhat[name][index]) for name, index in entries]
    )
    lines = {}
    for name, index in (entries[number] for number in np.sort(order[:MOST_TRACES])):
        label = f"{name}{list(index) or ''}: R-hat {chains.rhat[name][index]:.3f}"
        lines[label.replace("/", "_").replace("$", r"\$")] = chains.traces[name][:, :, *index]
    columns = min(len(lines), 3)
    grid = arviz_plots.plot_trace(
        from_dict({"posterior": lines, "sample_stats": chains.statistics}, check_conventions=False),
        backend="matplotlib",
        col_wrap=columns,
        visuals={"trace": {"width": 0.5, "alpha": 0.7}},
        figure_kwargs={
            "figsize": (4.4 * columns, 0.6 + 2.2 * -(-len(lines) // columns)),
            "layout": "constrained",
        },
    )
    figure = grid.get_viz("figure")
    pyplot.close(figure)
    figure.suptitle(f"Chains: {chains.diagnosis}", wrap=True)
    return figure


def _path(path: WeightPath) -> Figure:
    figure = Figure(figsize=(11.2, 4.2), layout="constrained")
    terms, trade = figure.subplots(1, 2)
    terms.errorbar(path.weights, path.minimum, 2 * path.minimum_error, fmt="ko-", label="min J")
    terms.plot(path.weights, path.kl, "s-", label="KL from the prior")
    terms.plot(path.weights, path.weights * path.expected_misfit, "^-", label="w E[misfit]")
    terms.set(xscale="log", xlabel="weight w", ylabel="nats", title=f"The terms of J ({path.method})")
    terms.legend()
    trade.plot(path.kl, path.expected_misfit, "o-")
    for index in range(0, len(path.weights), -(-len(path.weights) // 7)):
        place = path.kl[index], path.expected_misfit[index]
        trade.annotate(f"w = {path.weights[index]:.2g}", place, (4, 5), textcoords="offset points")
    trade.set(xlabel="KL from the prior, nats", ylabel="E[misfit]", title="Fit against information gained")
    trade.set(yscale="log" if path.expected_misfit.min() > 0 else "linear", xmargin=0.15, ymargin=0.1)
    return figure


def _choice(choice: WeightChoice) -> Figure:
    figure = Figure(figsize=(5.6, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(choice.weights, choice.log_densities - choice.log_densities.max(), "o-")
    axes.axvline(choice.weight, color="grey", linestyle="--")
    axes.set(xscale="log", yscale="symlog", xlabel="weight w", ylabel="held-out log density, less the best")
    axes.set_title(f"Cross-validation in {choice.folds} folds chooses w = {choice.weight:.3g}")
    return figure
