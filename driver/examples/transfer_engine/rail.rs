//! One device of this process, connected to one of the other's.

use anyhow::{Result, bail};
use mlx5::replay::Replay;
use mlx5::{
    Access, Bytes, Cq, Device, Inbox, Pd, PlacementPolicy, Qp, QpBuilder, Rc, Region, RemoteSlice,
    SrqBuilder,
};

use crate::cache::{PAGE, PAGES};
use crate::control::{Control, Note};

/// The message that follows a rail's share of a sequence: the sequence's number.
pub(crate) type Notice = [u8; 8];

pub(crate) struct Rail {
    pub(crate) qp: Qp<Rc, Replay>,
    pub(crate) cq: Cq,
    pub(crate) notices: Inbox,
    /// The same memory on both rails, under each device's own keys.
    pub(crate) cache: Region,
    pub(crate) peer_cache: RemoteSlice,
}

impl Rail {
    async fn connect(
        name: &str,
        first: Option<&Self>,
        access: Access,
        control: &mut Control,
    ) -> Result<Self> {
        let device = Device::open(name)?;
        let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
        let cache = match first {
            Some(first) => first.cache.share(&pd, access)?,
            None => Region::new(&pd, (PAGES * PAGE) as usize, access)?,
        };
        let placement = PlacementPolicy::new();
        let notices = SrqBuilder::new(&pd, &cq, 64).placement(placement);
        let notices = notices.create_inbox(Bytes::new(size_of::<Notice>() as u32))?;
        let qp = QpBuilder::rc(&pd, &cq).replay().placement(placement).send_depth(64);
        let qp = qp.create_on(&notices)?;

        control.send(&Note::Hello { endpoint: qp.endpoint(), cache: cache.remote() }).await?;
        let Note::Hello { endpoint, cache: peer_cache } = control.receive().await? else {
            bail!("the other process did not say hello");
        };
        Ok(Self { qp: qp.connect(&endpoint)?, cq, notices, cache, peer_cache })
    }
}

pub(crate) async fn connect(
    devices: [&str; 2],
    access: Access,
    control: &mut Control,
) -> Result<[Rail; 2]> {
    let first = Rail::connect(devices[0], None, access, control).await?;
    let second = Rail::connect(devices[1], Some(&first), access, control).await?;
    Ok([first, second])
}

/// Sleeps until a rail has something to poll, or a note comes.
pub(crate) async fn wait([a, b]: &mut [Rail; 2], control: &mut Control) -> Result<Option<Note>> {
    tokio::select! {
        ready = a.cq.ready() => ready?,
        ready = b.cq.ready() => ready?,
        note = control.receive() => return note.map(Some),
    }
    Ok(None)
}
