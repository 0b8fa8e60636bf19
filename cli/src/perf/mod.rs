//! `mlx5 perf`: bandwidth and latency, in the manner of perftest.

mod control;
mod end;
mod plan;
mod report;
mod traffic;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, Result, ensure};
use mlx5::Device;

use self::control::{Control, Message, VERSION, out_of_turn};
use self::end::{End, Route};
use self::plan::{Plan, Test};
use self::report::Report;
use crate::Verdict;
use crate::device::{DeviceArg, is_model};
use crate::output::Output;

#[derive(Debug, clap::Args)]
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
    #[arg(long, conflicts_with_all = ["server", "bind", "port"])]
    loopback: bool,
    /// The server's TCP port; 0 takes a free one
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// Where the server listens [default: 0.0.0.0, or 127.0.0.1 on the model]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "server")]
    bind: Option<IpAddr>,
    #[command(flatten)]
    device: DeviceArg,
    #[command(flatten)]
    route: Route,
    /// Give bandwidth in Gb/sec, not MiB/sec
    #[arg(long, alias = "report_gbits")]
    report_gbits: bool,
    /// perftest's command lines often have it; the clock used here does not follow the CPU's.
    #[arg(short = 'F', long = "CPU-freq", hide = true)]
    _ignore_cpu_frequency: bool,
    /// As in perftest, though there is only one choice.
    #[arg(short = 'c', long = "connection", value_parser = ["RC"], ignore_case = true, hide = true)]
    _connection: Option<String>,
    /// Likewise: each port of a card is a device of its own.
    #[arg(short = 'i', long = "ib-port", value_parser = ["1"], hide = true)]
    _ib_port: Option<String>,
}

pub(crate) fn run(args: Args, out: &mut Output) -> Result<Verdict> {
    let Args { ref plan, route, port, .. } = args;
    plan.check()?;
    let mut name = args.device.name(out)?;
    if is_model(&name) && !args.loopback && !name.contains(",udp") {
        ensure!(!name.contains(",ib"), "models in two processes talk RoCE; for ib, use --loopback");
        name += ",udp";
    }
    let device = Device::open(&name)?;
    let report = Report::new(out, &name, args.report_gbits);

    if args.loopback {
        let (near, far) = UnixStream::pair()?;
        let (near, far) = (Control::new(near)?, Control::new(far)?);
        thread::scope(|scope| {
            // If it fails, it tells the client.
            scope.spawn(|| serve(&device, plan.test, route, far, None));
            drive(&device, plan, route, near, report)
        })?;
    } else if let Some(host) = &args.server {
        let stream = TcpStream::connect((host.as_str(), port));
        let stream = stream.with_context(|| format!("no server at {host}, port {port}"))?;
        drive(&device, plan, route, Control::new(stream)?, report)?;
    } else {
        let anywhere = if is_model(&name) { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let listener = TcpListener::bind((args.bind.unwrap_or(anywhere.into()), port));
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        writeln!(io::stderr(), "Waiting for a client at {}", listener.local_addr()?)?;
        let control = Control::new(listener.accept()?.0)?;
        drop(listener);
        serve(&device, plan.test, route, control, Some(report))?;
    }
    Ok(Verdict::Fine)
}

fn drive(
    device: &Device,
    plan: &Plan,
    route: Route,
    mut control: Control,
    mut report: Report,
) -> Result<()> {
    let mut session = |control: &mut Control| {
        control.send(&Message::Hello { version: VERSION, plan: plan.clone() })?;
        let mut end = End::connect(device, plan, route, control, false)?;
        report.begin(plan)?;
        for size in plan.sizes() {
            let Message::Ready = control.receive()? else { return Err(out_of_turn()) };
            let row = traffic::measure(&mut end, size, control)?;
            control.send(&Message::Measured(row.clone()))?;
            report.add(row)?;
        }
        Ok(())
    };
    let result = session(&mut control);
    control.conclude(result)?;
    Ok(report.end(plan)?)
}

fn serve(
    device: &Device,
    test: Test,
    route: Route,
    mut control: Control,
    mut report: Option<Report>,
) -> Result<()> {
    let mut session = |control: &mut Control| {
        let Message::Hello { version: VERSION, plan } = control.receive()? else {
            return Err(out_of_turn().context("the client is another version of mlx5 perf"));
        };
        ensure!(
            plan.test == test,
            "the server runs {}, and the client {}",
            test.name(),
            plan.test.name()
        );
        plan.check()?;
        let mut end = End::connect(device, &plan, route, control, true)?;
        report.iter_mut().try_for_each(|report| report.begin(&plan))?;
        for size in plan.sizes() {
            control.send(&Message::Ready)?;
            traffic::answer(&mut end, size, control)?;
            let Message::Measured(row) = control.receive()? else { return Err(out_of_turn()) };
            report.iter_mut().try_for_each(|report| report.add(row.clone()))?;
        }
        Ok(plan)
    };
    let result = session(&mut control);
    let plan = control.conclude(result)?;
    Ok(report.map_or(Ok(()), |report| report.end(&plan))?)
}
