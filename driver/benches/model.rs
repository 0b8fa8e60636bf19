//! The software ConnectX under the safe API: its speed, 10,000 QPs, and ten million operations.
//!
//! `cargo bench -p mlx5 --bench model -- [speed] [scale] [soak]`. No figure here is a card's.

mod common;
mod on_model;

fn main() -> on_model::Result {
    on_model::run()
}
