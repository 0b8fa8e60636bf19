//! The DMA engine, which copies from one local buffer to another.

use mlx5_prm::{MmoMetadataSeg, MmoOpaque, WqeDataSeg};

use super::Core;
use super::failure::Failure;
use crate::memory::keys::{Access, Buffer, User};
use crate::memory::{Order, Stream};

/// The bytes that are read, and then written, at a time.
const PIECE: u32 = 64 << 10;

impl Core {
    /// Starts a copy. Its bytes land in any order as `stream` settles, so a later request that reads
    /// them needs a fence, as libmlx5's manual says.
    pub(super) fn copy(
        &mut self,
        (user, stream): (User, Stream),
        metadata: &MmoMetadataSeg,
        source: &WqeDataSeg,
        destination: &WqeDataSeg,
    ) -> Result<(), Failure> {
        let (from, to) = (Buffer::from(source), Buffer::from(destination));
        if from.len != to.len || from.len > self.settings.longest_copy {
            return Err(Failure::SEND_LENGTH);
        }
        let (address, len) = (metadata.local_address(), MmoOpaque::BYTES as u32);
        if metadata.mmo_control_31_0() != 0 || !address.is_multiple_of(len.into()) {
            return Err(Failure::BAD_WQE);
        }
        let opaque = Buffer { address, key: metadata.local_key(), len };
        for (access, buffer) in
            [(Access::LocalWrite, opaque), (Access::LocalRead, from), (Access::LocalWrite, to)]
        {
            self.memory.keys.check(user, access, buffer).map_err(Failure::sending)?;
        }
        let (mut bytes, placement) = (Vec::new(), (stream, Order::Any));
        for offset in (0..from.len).step_by(PIECE as usize) {
            bytes.clear();
            let (from, to) = (from.part(offset, PIECE), to.part(offset, PIECE));
            (self.memory.read(user, Access::LocalRead, from, &mut bytes))
                .and_then(|()| self.memory.write(user, Access::LocalWrite, to, &bytes, placement))
                .map_err(Failure::sending)?;
        }
        // What a card writes there is not published.
        let notes = MmoOpaque::new().to_array();
        (self.memory.write(user, Access::LocalWrite, opaque, &notes, placement))
            .map_err(Failure::sending)
    }
}
