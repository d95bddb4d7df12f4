"""Finds attention, and cuts its forward and backward passes into kernels.

The modules here use FlashAttention's letters:

    S = Q @ K.T         the scores               dP = dO @ V.T
    m = rowmax(S)       the row max              D  = rowsum(dO * O)     the row term
    P = exp(S - m)      the probabilities        dS = P / l * (dP - D)
    l = rowsum(P)       the row sum              dV = (P / l).T @ dO
    O = P @ V / l       the output               dK = dS.T @ Q,  dQ = dS @ K

S and dP are `Dot`s, and the other matrix products are `ChainedDot`s. A *tile* is a value with an
element for each query and key, such as P. A *row value* is the same for all keys, such as l.
"""
