"""A multifrontal direct solver, whose factors also give selected entries of the inverse.

`numeric` is the solver, over all ranks, and `selected_inverse` gives variances from its factors. On each rank,
`symbolic` finds the assembly tree that `fronts` describes, with the help of `dissection`. The compiled kernels that
walk that tree are in `elimination`, `substitution`, `rounded` and `takahashi`, and they reach BLAS through `dense`.
"""
