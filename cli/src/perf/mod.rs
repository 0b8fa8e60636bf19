//! `mlx5 perf`: bandwidth and latency, in the manner of perftest.

mod control;
mod end;
mod figures;
mod foreign;
mod form;
mod load;
mod managed;
mod plan;
mod queues;
mod report;
mod route;
mod saved;
mod session;
mod site;
mod traffic;
mod work;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result, ensure};
use mlx5::Device;
use socket2::{Domain, Socket, Type};

use self::control::Control;
use self::foreign::Foreign;
use self::form::Form;
use self::plan::Plan;
use self::report::Report;
use self::route::Route;
use self::session::{drive, serve};
use crate::Verdict;
use crate::device::{DeviceArg, is_model};
use crate::output::Output;

#[derive(Debug, clap::Args)]
// perftest takes any unambiguous start of an option, and people rely on that.
#[command(infer_long_args = true, args_override_self = true)]
#[command(after_help = "Examples:
  mlx5 perf write_bw --loopback --all
  mlx5 perf send_lat                        the server
  mlx5 perf send_lat -n 10000 192.0.2.1     the client, whose options both ends follow")]
pub(crate) struct Args {
    #[command(flatten)]
    plan: Plan,
    /// The server's host. Without it or --loopback, be the server
    server: Option<String>,
    /// Be both ends, on one device
    #[arg(long, conflicts_with_all = ["server", "bind", "port", "ipv6_addr"])]
    loopback: bool,
    /// The server's TCP port; 0 takes a free one
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// This end's address for TCP [default for the server: all of them, or loopback on the model]
    #[arg(long, alias = "bind_source_ip", value_name = "ADDRESS")]
    bind: Option<IpAddr>,
    /// Use IPv6 for the TCP connection between the ends
    #[arg(long)]
    ipv6_addr: bool,
    #[command(flatten)]
    device: DeviceArg,
    #[command(flatten)]
    foreign: Foreign,
    #[command(flatten)]
    route: Route,
    #[command(flatten)]
    form: Form,
}

pub(crate) fn run(args: Args, out: &mut Output) -> Result<Verdict> {
    let Args { plan, route, form, .. } = &args;
    args.foreign.check()?;
    plan.check()?;
    form.check(plan, out.wants_json())?;
    let mut name = match form.output {
        Some(_) => args.device.name_noting(&mut io::stderr())?,
        None => args.device.name(out)?,
    };
    if is_model(&name) && !args.loopback && !name.contains(",udp") {
        ensure!(!name.contains(",ib"), "models in two processes talk RoCE; for ib, use --loopback");
        name += ",udp";
    }
    let device = Device::open(&name)?;
    route.check(&device.port()?)?;
    let report = Report::new(out, &name, form);

    if args.loopback {
        let (near, far) = UnixStream::pair()?;
        let (near, far) = (Control::new(near)?, Control::new(far)?);
        thread::scope(|scope| {
            // If it fails, it tells the client.
            scope.spawn(|| serve(&device, plan.test, route, far, None));
            drive(&device, plan, route, near, report)
        })
    } else if let Some(host) = &args.server {
        let socket =
            args.call(host).with_context(|| format!("no server at {host}, port {}", args.port))?;
        drive(&device, plan, route, Control::new(socket)?, report)
    } else {
        let control = args.listen(is_model(&name))?;
        serve(&device, plan.test, route, control, Some(report))
    }
}

impl Args {
    /// Connects to the first of the server's addresses that answers.
    fn call(&self, host: &str) -> io::Result<Socket> {
        let mut outcome = Err(io::Error::other("it has no IPv6 address"));
        for address in (host, self.port).to_socket_addrs()? {
            if outcome.is_err() && (address.is_ipv6() || !self.ipv6_addr) {
                outcome = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(
                    |socket| {
                        self.bind
                            .map_or(Ok(()), |ip| socket.bind(&SocketAddr::new(ip, 0).into()))?;
                        socket.connect(&address.into()).map(|()| socket)
                    },
                );
            }
        }
        outcome
    }

    /// Waits for one client.
    fn listen(&self, is_model: bool) -> Result<Control> {
        let anywhere: IpAddr = match (self.ipv6_addr, is_model) {
            (false, false) => Ipv4Addr::UNSPECIFIED.into(),
            (false, true) => Ipv4Addr::LOCALHOST.into(),
            (true, false) => Ipv6Addr::UNSPECIFIED.into(),
            (true, true) => Ipv6Addr::LOCALHOST.into(),
        };
        let listener = TcpListener::bind((self.bind.unwrap_or(anywhere), self.port));
        let listener = listener.with_context(|| format!("cannot listen on port {}", self.port))?;
        writeln!(io::stderr(), "Waiting for a client at {}", listener.local_addr()?)?;
        Ok(Control::new(listener.accept()?.0)?)
    }
}
