//! The best case of the safe data path: constant lengths in one inlined loop, by the method of `tests/peer/peer_bench.c`.
//!
//! Usage: `cargo bench -q -p mlx5 --bench datapath -- [--json | --counts | --against=PEER.json] [WORKLOAD…]`
//!
//! The queues are made on the model, which then stands still: the harness plays the card.

mod best_case;
mod common;

fn main() -> mlx5::Result<()> {
    best_case::run()
}
