//! Connecting by socket address.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlx5::cm::{self, Connection, Connector, Event, Incoming, Listener};
use mlx5::prm::CmRejectReason;
use mlx5::{Device, Error, Grh, LinkLayer, QpBuilder, Request};

use crate::rig::{End, PATIENCE, Rig, Skip, pattern, same};

pub(crate) fn cm_connect(rig: &Rig) -> Result<String> {
    let (device, of_kernel) = (rig.far.device(), Device::list()?);
    let port = device.port()?;
    let is_shared = |device: &Device| of_kernel.iter().any(|info| info.name == device.name());
    let ip = match (port.link_layer, is_shared(rig.near.device()), is_shared(device)) {
        (LinkLayer::InfiniBand, true, true) => {
            ipoib_address(rig.near.device())?;
            ipoib_address(device)?.into()
        }
        (LinkLayer::InfiniBand, near, far) if near != far => {
            bail!(Skip("on InfiniBand the kernel reaches only a peer that has IPoIB".into()))
        }
        _ => port.default_gid().context("the port has no GID")?.gid.into(),
    };
    let address = SocketAddr::new(ip, 0);
    let (mut near, mut far) = rig.ends()?;
    let checked = connections(&mut near, &mut far, address, port.lid)
        .and_then(|()| datagrams(&near, &mut far, address, port.lid));
    match checked.as_ref().map_err(|error| error.downcast_ref()) {
        Err(Some(error @ (Error::MissingLibrary { .. } | Error::NoDevice { .. }))) => {
            bail!(Skip(error.to_string()))
        }
        _ => checked?,
    }
    Ok("a request refused and one accepted, with private data; a disconnect; a UD service found"
        .into())
}

/// An IPv6 address of one of the device's IPoIB interfaces. Linux gives each a link-local one.
fn ipoib_address(device: &Device) -> Result<Ipv6Addr> {
    let interfaces = Path::new("/sys/class/infiniband").join(device.name()).join("device/net");
    let table = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let found = table.lines().find_map(|line| {
        let mut columns = line.split_whitespace();
        let (digits, interface) = (columns.next()?, columns.next_back()?);
        let address = Ipv6Addr::from_bits(u128::from_str_radix(digits, 16).ok()?);
        interfaces.join(interface).exists().then_some(address)
    });
    let lacks = || format!("{} has no IPoIB interface that is up with IPv6", device.name());
    found.ok_or_else(|| anyhow!(Skip(lacks())))
}

/// Where to reach a listener. The scope of a link-local address is left for the asker's device to
/// give, as the listener's names an interface of its own.
fn address_of<T>(listener: &Listener<T>) -> SocketAddr {
    SocketAddr::new(listener.local_addr().ip(), listener.local_addr().port())
}

/// Runs `ask` while `answer` deals with its request, which must have `expected` as private data.
fn meet<T, A: Send, B>(
    listener: &mut Listener<T>,
    expected: &[u8],
    ask: impl FnOnce() -> A + Send,
    answer: impl FnOnce(Incoming<T>) -> Result<B>,
) -> (A, Result<B>) {
    thread::scope(|scope| {
        let asking = scope.spawn(ask);
        let answered = (|| {
            let incoming = listener.wait(Some(PATIENCE))?.context("no request came")?;
            same(incoming.private_data(), expected).context("in the request's private data")?;
            answer(incoming)
        })();
        (asking.join().expect("asking does not panic"), answered)
    })
}

fn expect(connection: &mut Connection, event: Event) -> Result<()> {
    let came = connection.wait(Some(PATIENCE))?;
    ensure!(came == Some(event), "the event was {came:?}, and not {event:?}");
    Ok(())
}

fn connections(near: &mut End, far: &mut End, address: SocketAddr, lid: u16) -> Result<()> {
    const LEN: u64 = 10_000;
    let mut listener = Listener::bind(far.pd.device(), address)?;
    let [request, refusal, reply] = [56, 148, 196].map(|len| pattern(len, len));
    let connector =
        Connector::new(address_of(&listener)).lid(lid).private_data(&request).timeout(PATIENCE);

    let qp = near.rc().create_send_only()?;
    let (asked, answered) =
        meet(&mut listener, &request, || connector.connect(qp), |it| Ok(it.reject(&refusal)?));
    let qp = match asked.err().context("a request that was refused succeeded")?.into_parts() {
        (Error::Rejected { reason: CmRejectReason::CONSUMER, private_data, .. }, qp) => {
            answered.and_then(|()| same(&private_data, &refusal)).map(|()| qp)?
        }
        (error, _) => return Err(error.into()),
    };

    let (peer, mut receives) = far.rc().create()?;
    (1..=2)
        .try_for_each(|cookie| Ok::<_, Error>(receives.post(far.memory.slice(0, LEN)?, cookie)?))?;
    let accept = |incoming: Incoming| Ok(incoming.accept(peer, &reply).map_err(Error::from)?);
    let (asked, answered) = meet(&mut listener, &request, || connector.connect(qp), accept);
    let ((mut peer, mut theirs), (mut qp, mut ours)) = (answered?, asked.map_err(Error::from)?);
    same(ours.private_data(), &reply)?;
    expect(&mut theirs, Event::Established)?;

    let bytes = near.fill(0, LEN, 1)?;
    qp.post(Request::send(near.memory.slice(0, LEN)?).cookie(1).signalled())?;
    near.expect(1)?;
    far.expect(1)?;
    far.holds(0, &bytes)?;
    let read = Request::read(far.memory.slice(LEN, LEN)?, near.memory.remote().slice(0, LEN)?);
    peer.post(read.cookie(3).signalled())?;
    far.expect(3)?;
    far.holds(LEN, &bytes)?;

    ours.disconnect()?;
    expect(&mut theirs, Event::Disconnected)?;
    expect(&mut ours, Event::Disconnected)?;
    ensure!(far.failure()?.is_flush(), "the last receive was not flushed");
    Ok(())
}

fn datagrams(near: &End, far: &mut End, address: SocketAddr, lid: u16) -> Result<()> {
    const LEN: u64 = 200;
    let mut listener = Listener::bind_ud(far.pd.device(), address)?;
    let [request, reply] = [180, 136].map(|len| pattern(len, len));
    let connector =
        Connector::new(address_of(&listener)).lid(lid).private_data(&request).timeout(PATIENCE);
    let (mut qp, _receives) = QpBuilder::ud(&near.pd, &near.cq).create()?;
    let (service, mut receives) = QpBuilder::ud(&far.pd, &far.cq).qkey(cm::QKEY).create()?;
    receives.post(far.memory.slice(0, Grh::BYTES as u64 + LEN)?, 4)?;

    let accept = |incoming: Incoming<mlx5::Ud>| Ok(incoming.accept(&service, &reply)?);
    let (asked, answered) = meet(&mut listener, &request, || connector.look_up(&qp), accept);
    let ((to, private_data), ()) = (asked?, answered?);
    same(&private_data, &reply)?;
    let bytes = near.fill(0, LEN, 2)?;
    qp.post_to(&to, Request::send(near.memory.slice(0, LEN)?))?;
    far.expect(4)?;
    far.holds(Grh::BYTES as u64, &bytes)
}
