//! The memory side of the seam: regions, which are keys, and rings, which lie in umems.

use std::any::Any;
use std::fmt::Debug;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;

use mlx5_prm::{CommandOpcode, CommandStatus, Mkc};

use super::{Resource, Span};
use crate::values::{Error, Result, log};

/// The largest page that a key is described in.
const LARGEST_KEY_PAGE: usize = 1 << 30;

/// Memory to make a region of.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Memory<'a> {
    /// Part of this process's address space.
    Host(&'a Span),
    /// Part of a dma-buf.
    DmaBuf { fd: BorrowedFd<'a>, offset: u64, len: usize },
}

impl Memory<'_> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(span) => span.len(),
            Self::DmaBuf { len, .. } => len,
        }
    }

    /// The pointer, or the offset in the dma-buf.
    pub(crate) fn position(self) -> u64 {
        match self {
            Self::Host(span) => span.as_ptr().addr().get() as u64,
            Self::DmaBuf { offset, .. } => offset,
        }
    }

    /// The largest page worth describing it in. A key's address must equal the position modulo
    /// this: Linux demands that for the host's page, and uses no larger page than they agree in.
    pub(crate) fn page(self) -> usize {
        (1 << self.len().max(1).ilog2()).clamp(rustix::param::page_size(), LARGEST_KEY_PAGE)
    }
}

/// A protection domain.
pub(crate) trait Domain: Resource {
    /// Makes a key over all of `memory` for each context, or none at all, and gives their values.
    ///
    /// A context has the address, the rights and the ordering, and a tag that may be ignored. Their
    /// addresses agree modulo [`Memory::page`], and the device may write through all or none.
    fn register(&self, memory: Memory<'_>, contexts: &[Mkc]) -> Result<Keys>;

    /// Makes one key over `memory`, which is of the same device, from `offset` on. Its addresses
    /// start at 0. The context has the length and the rights.
    fn register_on_card(&self, memory: &dyn CardMemory, offset: u64, context: &Mkc)
    -> Result<Keys>;
}

/// Memory on the card. An access must lie within it, and be to whole, aligned dwords.
pub(crate) trait CardMemory: Resource + Any {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()>;

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;
}

/// For when the back end finds no room itself, or is not told firmware's answer.
pub(super) fn out_of_card_memory() -> Error {
    let (opcode, status) = (CommandOpcode::ALLOC_MEMIC, CommandStatus::EXCEED_LIMIT);
    Error::Command { opcode, op_mod: 0, status, syndrome: 0 }
}

impl dyn CardMemory {
    /// The memory as the type of the back end that made it.
    pub(super) fn of_own<T: CardMemory>(&self) -> &T {
        (self as &dyn Any).downcast_ref().expect("the memory is of the domain's device")
    }
}

/// The values of a region's keys, and what destroys them.
pub(crate) type Keys = (Vec<u32>, Box<dyn Resource>);

/// Memory that umems can be cut from; see [`Backend::attach`](super::Backend::attach).
pub(crate) trait Attached: Resource {
    /// Makes a umem whose byte 0 is at `offset`, and gives its number.
    fn umem(
        &self,
        offset: usize,
        len: usize,
        device_writes: bool,
    ) -> Result<(u32, Box<dyn Resource>)>;
}

/// Keys or umems, and what keeps their memory in place until the last of them is destroyed.
#[derive(Debug)]
pub(super) struct Registration<M> {
    parts: Vec<Box<dyn Resource>>,
    memory: ManuallyDrop<M>,
}

impl<M: Debug + Send + Sync + 'static> Registration<M> {
    pub(super) fn of(part: impl Resource + 'static, memory: M) -> Box<dyn Resource> {
        Box::new(Self { parts: vec![Box::new(part)], memory: ManuallyDrop::new(memory) })
    }

    /// Makes a key for each context. If one is refused, those before it are destroyed again.
    pub(super) fn of_keys<K: Resource + 'static>(
        memory: M,
        contexts: &[Mkc],
        create: impl Fn(&Mkc) -> Result<(u32, K)>,
    ) -> Result<Keys> {
        let mut made = Box::new(Self { parts: Vec::new(), memory: ManuallyDrop::new(memory) });
        let mut values = Vec::new();
        for context in contexts {
            match create(context) {
                Ok((value, key)) => {
                    values.push(value);
                    made.parts.push(Box::new(key));
                }
                Err(refusal) => {
                    if let Err(error) = made.release() {
                        log!(warn, "the device keeps a key, so its memory is leaked: {error}");
                    }
                    return Err(refusal);
                }
            }
        }
        Ok((values, made))
    }
}

impl<M: Debug + Send + Sync> Resource for Registration<M> {
    fn release(self: Box<Self>) -> Result<()> {
        // Each is tried, so that a refusal leaves as little access as it can.
        let outcomes = Vec::from_iter(self.parts.into_iter().map(Resource::release));
        outcomes.into_iter().collect::<Result<()>>()?;
        drop(ManuallyDrop::into_inner(self.memory));
        Ok(())
    }
}
