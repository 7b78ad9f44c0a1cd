"""The bigram dependency model of Mao et al. (2025), fitted by EM over MPI."""
