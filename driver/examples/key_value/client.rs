//! The end that stores values and fetches them again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::cm::{Connection, Connector, Event};
use mlx5::prm::CmRejectReason;
use mlx5::{
    AsyncCq, AsyncQp, Buffer, BufferPool, Bytes, Completions, Cq, Error, Inbox, Pd, QpBuilder,
    SrqBuilder,
};
use tokio::task::JoinSet;

use crate::protocol::{DONE, GET, LONGEST, MISSING, PUT, compose};

/// With the default of seven retries, either end gives the other up after about four seconds.
const ACK_TIMEOUT: Duration = Duration::from_millis(500);

/// What all connections share.
struct Client {
    pd: Pd,
    cq: AsyncCq,
    inbox: Inbox,
    pool: BufferPool,
}

pub(crate) async fn run(pd: Pd, address: SocketAddr, connections: u32, rounds: u64) -> Result<()> {
    // Each connection has room for two requests and one reply.
    let cq = AsyncCq::new(Cq::new(pd.device(), connections.saturating_mul(3))?)?;
    let inbox = SrqBuilder::new(&pd, &cq, connections).create_inbox(Bytes::new(LONGEST))?;
    let pool = BufferPool::new(&pd, connections, LONGEST as usize)?;
    let client = Arc::new(Client { pd, cq, inbox, pool });

    println!("connecting to {address}");
    let mut links = Vec::new();
    for id in 0..connections {
        links.push(Link::connect(client.clone(), address, id.into()).await?);
    }
    println!("{connections} connections");

    let mut tasks = JoinSet::from_iter(links.into_iter().map(|link| link.exercise(rounds)));
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    println!("{} values stored and fetched, all intact", u64::from(connections) * rounds);
    Ok(())
}

struct Link {
    client: Arc<Client>,
    id: u64,
    qp: AsyncQp,
    replies: Completions,
    connection: Connection,
}

impl Link {
    async fn connect(client: Arc<Client>, address: SocketAddr, id: u64) -> Result<Self> {
        let Client { pd, cq, inbox, .. } = &*client;
        let replies = cq.completions(id, 1)?;
        let builder = QpBuilder::rc(pd, cq).send_depth(2).ack_timeout(ACK_TIMEOUT).context(id);
        let mut qp = builder.create_on(inbox)?;
        let (qp, connection) = loop {
            match Connector::new(address).connect_async(qp).await.map_err(|it| it.into_parts()) {
                // The server had not yet noticed the death of a client with this address.
                Err((Error::Rejected { reason: CmRejectReason::STALE_CONNECTION, .. }, again)) => {
                    qp = again;
                }
                outcome => break outcome.map_err(|(error, _)| error)?,
            }
        };
        Ok(Self { qp: cq.attach(qp)?, client, id, replies, connection })
    }

    /// Sends a request, and gives the reply where it arrived.
    async fn call(&mut self, verb: u8, key: &[u8], value: &[u8]) -> Result<Buffer> {
        let mut request = self.client.pool.take().context("each connection has a buffer")?;
        compose(&mut request, &[&[verb, key.len().try_into()?], key, value])?;
        self.qp.send(request).await?;
        let reply = tokio::time::timeout(Duration::from_secs(60), self.replies.next()).await??;
        Ok(self.client.inbox.buffer(reply.into_message().context("no message")?))
    }

    async fn exercise(mut self, rounds: u64) -> Result<()> {
        for round in 0..rounds {
            let key = format!("{}/{}/{round}", std::process::id(), self.id);
            let value = key.repeat(1 + round as usize % 16);
            let (key, value) = (key.as_bytes(), value.as_bytes());
            if round == 0 {
                ensure!(*self.call(GET, b"nothing", b"").await? == [MISSING], "a ghost is found");
            }
            ensure!(*self.call(PUT, key, value).await? == [DONE], "a value is refused");
            let reply = self.call(GET, key, b"").await?;
            ensure!(reply.split_first() == Some((&DONE, value)), "a value has changed");
        }
        self.connection.disconnect()?;
        while self.connection.next().await? == Event::Established {}
        Ok(())
    }
}
