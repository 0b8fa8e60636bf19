use mlx5_prm::CmdHcaCap;

fn main() {
    let _ = CmdHcaCap::new().with_log_max_qp_sz(128_u8);
}
