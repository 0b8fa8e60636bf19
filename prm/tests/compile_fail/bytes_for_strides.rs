use mlx5_prm::{Bytes, QpcExt};

fn main() {
    let _ = QpcExt::new().with_max_receive_send_message_size(Bytes::new(8192_u16));
}
