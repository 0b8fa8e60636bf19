//! The data path as an application meets it: lengths, regions and queues are known only at run
//! time, and each operation sits behind a call. `tests/peer` has the same work for libmlx5 and UCX.
//!
//! Usage: `cargo bench -q -p mlx5 --bench application -- [--against=PEER.txt] [PART]…`
//!
//! The parts are `counts` (the default), `copy`, `scale`, `size` and `sharing`.

mod app;
mod common;

fn main() -> anyhow::Result<()> {
    app::run()
}
