use mlx5_prm::Qpc;

fn main() {
    let number: u32 = 0x100_0000;
    let _ = Qpc::new().with_remote_qpn(number);
}
