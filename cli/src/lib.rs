//! The mlx5 program: self-test and bring-up tools for ConnectX cards.
