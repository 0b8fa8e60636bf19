//! The options of perftest that change nothing here, and those that cannot be honoured.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches};

/// Each option is written as perftest's help has it: perhaps a letter and a comma, then its name,
/// then `=` if it takes a value.
///
/// What these ask for is always so here, or only concerns how perftest's two ends talk.
const IDLE: &[&str] = &[
    "F,CPU-freq",
    "z,comm_rdma_cm",
    "disable_dynamic_polling",
    "disable_numa",
    "disable_pcie_relaxed",
    "dont_xchg_versions",
    "no_enhanced_reorder",
    "no_lock",
    "use_old_post_send",
];

/// Options, and why they are refused.
const REFUSED: &[(&[&str], &str)] = &[
    (
        &[
            "use_cuda=",
            "use_cuda_bus_id=",
            "use_cuda_dmabuf",
            "use_cuda_pcie_mapping",
            "cuda_mem_type=",
            "use_data_direct",
            "gpu_touch=",
            "use_rocm=",
            "use_rocm_dmabuf",
            "use_neuron=",
            "use_neuron_dmabuf",
            "use_hl=",
            "use_mlu=",
            "use_mlu_dmabuf",
            "use_musa=",
            "use_musa_bus_id=",
            "use_musa_dmabuf",
            "use_musa_pcie_mapping",
            "use_opencl=",
            "opencl_platform_id=",
        ],
        "mlx5 perf links no GPU library, so it can only measure host memory",
    ),
    (
        &[
            "mmap=",
            "mmap-offset=",
            "use-null-mr",
            "use_ib_dm_dmabuf=",
            "mr_per_qp",
            "payload_file_path=",
        ],
        "all QPs share one ordinary region to send from, and one to receive into",
    ),
    (&["odp"], "the driver pins its memory, and has no paging on demand"),
    (
        &["O,dualport", "report-per-port"],
        "each port of a ConnectX is a device of its own; run one measurement on each",
    ),
    (
        &["g,mcg", "M,MGID=", "connectionless"],
        "mlx5 perf measures between two ends, not to a group",
    ),
    (
        &["rate_limit=", "rate_units=", "rate_limit_type=", "burst_size=", "typical_pkt_size="],
        "mlx5 perf has no rate limiter; a smaller --tx-depth lowers the load",
    ),
    (
        &["C,report-cycles", "H,report-histogram", "report-histogrm", "U,report-unsorted"],
        "mlx5 perf gives latency only as a summary in microseconds, with percentiles",
    ),
    (&["W,report-counters="], "mlx5 perf reads no counters; read them in sysfs before and after"),
    (
        &["data_validation", "data_validation_debug"],
        "mlx5 perf does not look at the data; `mlx5 selftest` checks every byte",
    ),
    (&["pin_cores=", "numa_node="], "mlx5 perf does not place itself; use taskset or numactl"),
    (
        &["X,vector=", "cqe_poll=", "recv_post_list="],
        "each end has one CQ, which it polls until it is empty, posting each receive again at once",
    ),
    (&["dlid="], "each end takes the other's address from the other end itself"),
    (
        &["use_ooo", "log_dci_streams=", "log_active_dci_streams="],
        "mlx5 perf measures only queues that keep their requests in order",
    ),
    (
        &[
            "aes_xts",
            "aes_block_size=",
            "data_enc_keys_number=",
            "kek_path=",
            "credentials_path=",
            "data_enc_key_app_path=",
            "encrypt_on_tx",
            "sig_before",
            "sig_offload",
            "tph_mem=",
            "ph=",
            "cpu_id=",
        ],
        "the driver has no encryption, signatures or PCIe hints",
    ),
    (
        &[
            "source_mac=",
            "dest_mac=",
            "dest_ip=",
            "source_port=",
            "dest_port=",
            "ethertype=",
            "promiscuous",
            "flows=",
            "vlan_en",
        ],
        "it is for perftest's tests of raw Ethernet, which the driver does not have",
    ),
    (&["wait_destroy="], "mlx5 perf destroys its queues as soon as it has measured"),
    (&["V,version"], "this is not perftest; `mlx5 --version` gives this program's version"),
    (&["unsolicited_write", "congest_type="], "it is a feature of another vendor's cards"),
];

/// The first refused option that was given, and the reason.
#[derive(Debug)]
pub(super) struct Foreign(Option<(&'static str, &'static str)>);

impl Foreign {
    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Some((name, reason)) => bail!("perftest's --{name} cannot be honoured: {reason}"),
            None => Ok(()),
        }
    }
}

fn refused() -> impl Iterator<Item = (&'static str, &'static str)> {
    REFUSED.iter().flat_map(|&(options, reason)| options.iter().map(move |&it| (it, reason)))
}

fn name(option: &'static str) -> &'static str {
    option.split_once(',').map_or(option, |(_, name)| name).trim_end_matches('=')
}

impl clap::Args for Foreign {
    fn augment_args(command: Command) -> Command {
        let options = IDLE.iter().copied().chain(refused().map(|(option, _)| option));
        command.args(options.map(|option| {
            let letter = option.split_once(',').and_then(|(letter, _)| letter.chars().next());
            let arg = Arg::new(name(option)).long(name(option)).short(letter).hide(true);
            // Without its value too, such an option is to be explained.
            let values = 0..=usize::from(option.ends_with('='));
            arg.action(ArgAction::Append).num_args(values).default_missing_value("")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Foreign {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut refused = refused().map(|(option, reason)| (name(option), reason));
        Ok(Self(refused.find(|(name, _)| matches.contains_id(name))))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
