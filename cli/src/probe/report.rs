//! The one file that says all that was learned of a card. `docs/probe.md` describes it.
//!
//! It is a file of saved capabilities with more keys, and is written again after each step, so
//! that a run which is cut short keeps what it had found.

use std::path::{Path, PathBuf};
use std::{fs, mem};

use anyhow::{Context, Result, ensure};
use mlx5::Device;
use mlx5_selftest::probe::{Finding, Refusal};
use mlx5_selftest::{Check, Outcome, SelfTest};
use serde_json::{Value, json};

use super::private;
use super::session::Session;
use crate::{caps, product, selftest};

pub(super) struct Report {
    path: PathBuf,
    document: Value,
    /// Of the devices, to be kept out of the file.
    names: Vec<String>,
}

impl Report {
    pub(super) fn start(path: &Path, device: &Device) -> Result<Self> {
        ensure!(path != "-", "the results go to standard output; name a file for the report");
        let mut refusals: Vec<Refusal> = Vec::new();
        let card = caps::query(device, |page, error| {
            let Some(refusal) = Refusal::of(format_args!("capability pages {page}"), error) else {
                return;
            };
            match refusals
                .iter_mut()
                .find(|same| (same.status, same.syndrome) == (refusal.status, refusal.syndrome))
            {
                Some(same) => same.during += &format!(", {page}"),
                None => refusals.push(refusal),
            }
        })?;
        let mut saved = Vec::new();
        card.write(&mut saved)?;
        let mut saved: Value = serde_json::from_slice(&saved)?;
        let pages = saved["pages"].take();
        let mut document = saved;
        document["device"] = private::device_name(device.name()).into();
        document["product"] = product::name(card.device_id()).into();
        document["versions"] = json!({
            "mlx5": env!("CARGO_PKG_VERSION"),
            "kernel": fs::read_to_string("/proc/sys/kernel/osrelease").ok().as_deref().map(str::trim),
            "rdma_core": rdma_core(),
            "firmware": caps::firmware(&card),
        });
        for list in ["quirks", "experiments", "checks", "refusals"] {
            document[list] = json!([]);
        }
        // They go last, as people read the rest.
        document.as_object_mut().map(|keys| keys.shift_remove("pages"));
        document["pages"] = pages;

        let mut report = Self { path: path.into(), document, names: vec![device.name().into()] };
        refusals.iter().for_each(|refusal| report.add_refusal(None, refusal));
        report.write()?;
        Ok(report)
    }

    pub(super) fn add_experiment(
        &mut self,
        entry: &Value,
        finding: Option<&Finding>,
    ) -> Result<()> {
        self.add_result("experiments", entry.clone());
        for refusal in finding.iter().flat_map(|finding| &finding.refusals) {
            self.add_refusal(entry["name"].as_str(), refusal);
        }
        for &quirk in finding.iter().flat_map(|finding| &finding.quirks) {
            self.push("quirks", quirk.into());
        }
        self.write()
    }

    /// Runs every check. Returns how many failed.
    pub(super) fn add_self_test(
        &mut self,
        session: &mut Session<impl Fn() -> mlx5::Result<Device>>,
        peer: Option<&Device>,
    ) -> Result<usize> {
        let mut failed = 0;
        for check in Check::all() {
            let test = session
                .device()
                .and_then(|device| SelfTest::between(&device, peer.unwrap_or(&device)));
            let outcome = test
                .map_or_else(|error| Outcome::Failed(error.to_string()), |test| test.run(check));
            failed += usize::from(matches!(outcome, Outcome::Failed(_)));
            let (result, detail) = selftest::words(outcome);
            self.add_result(
                "checks",
                json!({"name": check.name(), "result": result, "detail": detail}),
            );
            self.write()?;
        }
        Ok(failed)
    }

    /// Keeps another device's name out of the file.
    pub(super) fn hide(&mut self, device: &Device) {
        self.names.push(device.name().into());
    }

    fn add_result(&mut self, list: &str, mut entry: Value) {
        let detail = mem::take(&mut entry["detail"]);
        entry["detail"] = private::text(detail.as_str().unwrap_or_default(), &self.names).into();
        self.push(list, entry);
    }

    fn add_refusal(&mut self, experiment: Option<&str>, refusal: &Refusal) {
        let entry = json!({
            "experiment": experiment,
            "during": refusal.during,
            "command": refusal.opcode.to_string(),
            "status": refusal.status.raw(),
            "status_name": refusal.status.name().map(str::to_uppercase),
            "syndrome": refusal.syndrome,
        });
        self.push("refusals", entry);
    }

    fn push(&mut self, list: &str, entry: Value) {
        self.document[list].as_array_mut().expect("`start` makes each list").push(entry);
    }

    fn write(&self) -> Result<()> {
        fs::write(&self.path, format!("{:#}\n", self.document))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The version of rdma-core that is loaded, which ends its library's file name, as in
/// `libibverbs.so.1.14.56.0`. None is unless the device is the kernel's.
fn rdma_core() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let version = maps.lines().find_map(|line| line.rsplit_once("/libibverbs.so."))?.1;
    version.splitn(3, '.').nth(2).map(String::from)
}
