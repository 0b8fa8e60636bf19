use mlx5_prm::InitialSeg;

fn main() {
    let _ = InitialSeg::new().with_cmdq_phy_addr(0x1234_u64);
}
