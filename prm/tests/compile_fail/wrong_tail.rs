use mlx5_prm::{Klm, Umem};

fn main() {
    let _ = Umem::new().set_mtt(&[Klm::new()]);
}
