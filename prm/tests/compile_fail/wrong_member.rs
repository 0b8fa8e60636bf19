use mlx5_prm::{AtomicCaps, EventType};

fn main() {
    let _ = AtomicCaps::new().qp_sizes().contains(EventType::CMD);
}
