use mlx5_prm::Wq;

fn main() {
    let queue = Wq::new();
    let _ = queue.with_stride_size(queue.page_size());
}
