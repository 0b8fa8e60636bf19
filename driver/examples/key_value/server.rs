//! The end that keeps the values.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use mlx5::cm::{Connection, Event, Incoming, Listener};
use mlx5::{
    AsyncCq, AsyncQp, Buffer, Bytes, Completions, Cq, ErrorKind, Inbox, Pd, QpBuilder, RemoteSlice,
    Request, SrqBuilder,
};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::protocol::{DONE, GET, LONGEST, MALFORMED, MISSING, PUT, compose, parse};

/// How many requests may be in the server at once. Further clients wait and try again by themselves.
const BUFFERS: u32 = 2047;
/// How many requests one client may have waiting. One that sends more is cut off.
const PIPELINE: usize = 8;
/// How long a client may leave a reply untaken.
const PATIENCE: Duration = Duration::from_secs(30);
/// After this long without a request, the server asks whether the client is still there.
const QUIET: Duration = Duration::from_secs(2);

struct Server {
    pd: Pd,
    cq: AsyncCq,
    inbox: Inbox,
    values: Mutex<HashMap<Vec<u8>, Vec<u8>>>,
}

pub(crate) async fn run(pd: Pd, port: u16, connections: Option<u64>) -> Result<()> {
    let ip = pd.device().port()?.default_gid().context("the port has no address")?.gid.into();
    let mut listener = Listener::bind(pd.device(), SocketAddr::new(ip, port))?;
    let cq = AsyncCq::new(Cq::new(pd.device(), BUFFERS)?)?;
    let inbox = SrqBuilder::new(&pd, &cq, BUFFERS).create_inbox(Bytes::new(LONGEST))?;
    let server = Arc::new(Server { pd, cq, inbox, values: Mutex::default() });
    println!("listening on {}", listener.local_addr());

    let (mut tasks, mut id, mut most, mut left, mut lost) = (JoinSet::new(), 0, 0, 0, 0);
    while Some(left + lost) != connections {
        tokio::select! {
            incoming = listener.next() => {
                id += 1;
                match server.accept(incoming?, id) {
                    Ok(client) => _ = tasks.spawn(server.clone().attend(client)),
                    Err(error) => eprintln!("a client is refused: {error}"),
                }
                most = most.max(tasks.len());
            }
            Some(ended) = tasks.join_next() => match ended? {
                Ok(()) => left += 1,
                Err(_) => lost += 1,
            }
        }
    }
    let values = server.values.lock().unwrap().len();
    println!("{left} clients left and {lost} were lost; {most} at once; {values} values");
    Ok(())
}

struct Client {
    qp: AsyncQp,
    requests: Completions,
    connection: Connection,
}

impl Server {
    fn accept(&self, incoming: Incoming, id: u64) -> Result<Client> {
        let requests = self.cq.completions(id, PIPELINE)?;
        let builder = QpBuilder::rc(&self.pd, &self.cq).send_depth(2).context(id);
        let qp = match builder.create_on(&self.inbox) {
            Err(error) if error.kind() == ErrorKind::CqTooSmall => {
                self.cq.resize(2 * self.cq.capacity())?;
                builder.create_on(&self.inbox)?
            }
            created => created?,
        };
        let (qp, connection) = incoming.accept(qp, b"")?;
        Ok(Client { qp: self.cq.attach(qp)?, requests, connection })
    }

    /// Serves a client until it disconnects, or fails if it is lost. Either way its queue pair is
    /// then destroyed, which gives back any buffer that a reply still holds.
    async fn attend(self: Arc<Self>, client: Client) -> Result<()> {
        let Client { qp, requests, mut connection } = client;
        let end = async {
            while connection.next().await? == Event::Established {}
            Ok(())
        };
        tokio::select! {
            biased;
            ended = end => ended,
            failed = self.serve(&qp, requests) => failed,
        }
    }

    async fn serve(&self, qp: &AsyncQp, mut requests: Completions) -> Result<()> {
        loop {
            let Ok(request) = timeout(QUIET, requests.next()).await else {
                // A client that has died says nothing, but then an empty write fails.
                qp.post(Request::write((), RemoteSlice::new(0, 0, 0))).await?;
                continue;
            };
            let mut buffer = self.inbox.buffer(request?.into_message().context("no message")?);
            self.answer(&mut buffer)?;
            timeout(PATIENCE, qp.send(buffer)).await??;
        }
    }

    /// Replaces the request with its reply.
    fn answer(&self, buffer: &mut Buffer) -> Result<()> {
        let mut values = self.values.lock().unwrap();
        let (status, value) = match parse(buffer) {
            Some((GET, key, [])) => values.get(key).map_or((MISSING, &[][..]), |it| (DONE, it)),
            Some((PUT, key, value)) => {
                values.insert(key.to_vec(), value.to_vec());
                (DONE, &[][..])
            }
            _ => (MALFORMED, &[][..]),
        };
        compose(buffer, &[&[status], value])
    }
}
