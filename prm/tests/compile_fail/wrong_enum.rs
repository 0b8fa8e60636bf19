use mlx5_prm::{DctState, Qpc};

fn main() {
    let _ = Qpc::new().with_state(DctState::ACTIVE);
}
