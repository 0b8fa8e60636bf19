use mlx5_prm::WqeCtrlSeg;

fn main() {
    let _ = WqeCtrlSeg::new().with_wqe_index(0x1_0000);
}
