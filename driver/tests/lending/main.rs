//! Lent buffers and futures, on the model.

#![allow(unsafe_code)]

mod buffers;
mod costs;
mod futures;
mod messages;

use mlx5::{Buffer, BufferPool};

fn filled(pool: &BufferPool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}
