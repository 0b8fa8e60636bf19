use mlx5_prm::{Log2, Qpc, u5};

fn main() {
    let _ = Qpc::new().with_page_size(Log2::new(u5::new(12)));
}
