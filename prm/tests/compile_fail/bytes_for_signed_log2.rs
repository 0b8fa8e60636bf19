use mlx5_prm::{Bytes, Pow2, Wq};

fn main() {
    let count: Pow2<Bytes<u64>, 1, 16> = Pow2::MIN;
    let _ = Wq::new().with_strides_per_wqe(count);
}
