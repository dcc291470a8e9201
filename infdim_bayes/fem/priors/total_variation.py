"""The TV-Gaussian prior, which keeps edges."""

import numpy as np

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.composite_priors import TransformedPrior
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.distributions.variation.functional import Variation
from infdim_bayes.errors import InputError
from infdim_bayes.fem.priors.differences import differences_of
from infdim_bayes.runtime.checks import positive_number
from infdim_bayes.runtime.collectives import require_same


class TotalVariation(TransformedPrior):
    """The measure with the density exp(-`strength` TV(m)), up to a constant, against a Gaussian prior.

    This is the TV-Gaussian prior of Yao, Hu and Li (2016). Its MAP points are flat between sharp edges. TV(m) is the
    integral of the length of grad m, which for a vector is the Frobenius norm. A discontinuous field adds the integral
    of its jumps over the facets. An array has the sum of the lengths of its forward differences.

    `find_map` and the samplers take it. `laplace`, and what rests on that, does not. `Positive` and `Bounded` go
    around it, and the total variation is then that of their Gaussian coordinate, such as log m.

    Args:
        prior: The Gaussian, on one field or one array. It should be wide and rough, or it will blur the edges itself.
        strength: The cost, in nats, of an edge of unit height and of unit length, or of unit area in 3D.

    Attributes:
        base: The Gaussian.
        strength: The strength.

    Raises:
        InputError: If the prior is not a plain Gaussian on an array or on a Lagrange or DG space, or if the strength
            is not a positive number.
    """

    def __init__(self, prior: Prior, *, strength: float) -> None:
        if not isinstance(prior, Prior) or prior.transform or prior.penalties or prior.space.has_parts:
            raise InputError(
                f"TotalVariation takes a Gaussian prior on one field or array, not a {type(prior).__name__}. Put "
                "Positive, Bounded or a dict of parts around it, as in Positive(TotalVariation(prior, strength=10))"
            )
        self.strength = positive_number("strength", strength)
        require_same(prior.space.comm, "the strength", np.array(self.strength))
        differences, volumes = differences_of(prior.space)
        if not differences.rows.size or prior.space.size < 2:
            raise InputError(f"TotalVariation needs unknowns that are neighbours, and {prior.space} has none")
        variation = Variation(differences, volumes, self.strength, prior.center)
        super().__init__(prior, None)
        self.penalties, self.arguments = {"": variation}, {"prior": prior, "strength": strength}
        del self.mean  # which was the Gaussian's

    def variation(self, parameter: ParameterLike) -> float:
        """Return the total variation TV(m), without the strength. All ranks call this together.

        Args:
            parameter: A field or an array like the prior's.

        Returns:
            The number, on every rank.
        """
        return (
            self.penalties[""].values(self.space.unwrap(parameter, "the parameter"), 0.0).item()
            / self.strength
        )

    def untransformed(self) -> Prior:
        return self
