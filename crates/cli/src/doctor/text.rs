//! The report in words. The findings come last, where the eye rests.

use std::net::SocketAddr;

use comfy_table::{Table, presets};

use super::finding::{Finding, FlowEnd, NicName, Severity, Witness, format_megabits, format_rate};
use super::report::{Device, ProbeReport, ProbedNic, RankReport, Report};
use crate::text::{counted, distinct, list, name_ranks, printable};
use crate::units::format_size;

const WIDTH: usize = 100;
/// Unless all are asked for.
const NICS_SHOWN: usize = 16;
const FINDINGS_OF_A_KIND: usize = 8;

#[derive(Default)]
struct Page(String);

impl Page {
    fn heading(&mut self, text: &str) {
        let gap = if self.0.is_empty() { "" } else { "\n" };
        self.0 += &format!("{gap}{}\n", printable(text));
    }

    /// Lines after the first start under the end of `lead`.
    fn paragraph(&mut self, lead: &str, text: &str) {
        let mut line = lead.to_owned();
        for word in printable(text).split(' ') {
            if line.len() > lead.len() && line.len() + word.len() > WIDTH {
                self.0 += &format!("{}\n", line.trim_end());
                line = " ".repeat(lead.len());
            }
            line += &format!("{word} ");
        }
        self.0 += &format!("{}\n", line.trim_end());
    }

    fn table<const N: usize>(&mut self, rows: impl IntoIterator<Item = [String; N]>) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
        for line in table.lines() {
            self.0 += &format!(" {}\n", line.trim_end());
        }
    }
}

pub fn render(report: &Report, verbose: bool) -> String {
    let mut page = Page::default();
    for rank in report
        .ranks
        .iter()
        .take(if verbose { usize::MAX } else { 1 })
    {
        describe_rank(&mut page, rank, report.ranks.len(), verbose);
    }
    if let Some(probe) = report.probe.as_ref().filter(|probe| probe.pairs > 0) {
        describe_probe(&mut page, probe, verbose);
    }
    for alike in report
        .findings
        .chunk_by(|a, b| (a.severity, a.kind) == (b.severity, b.kind))
    {
        let shown = if verbose {
            alike.len()
        } else {
            alike.len().min(FINDINGS_OF_A_KIND)
        };
        alike[..shown]
            .iter()
            .for_each(|finding| describe_finding(&mut page, finding, report));
        if shown < alike.len() {
            page.heading(&format!(
                "And {} more like that; see --verbose.",
                alike.len() - shown
            ));
        }
    }
    page.heading(&verdict(&report.findings));
    page.0
}

fn verdict(findings: &[Finding]) -> String {
    let kinds = [
        (Severity::Fault, "fault"),
        (Severity::Warning, "warning"),
        (Severity::Note, "note"),
    ];
    let counts = kinds.into_iter().filter_map(|(severity, noun)| {
        let number = findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count();
        (number > 0).then(|| counted(number, noun))
    });
    match findings.first().map(|worst| worst.severity) {
        None => "Healthy.".into(),
        Some(Severity::Note) => format!("Healthy, with {}.", list(counts)),
        Some(_) => format!("Found {}.", list(counts)),
    }
}

fn describe_rank(page: &mut Page, rank: &RankReport, ranks: usize, verbose: bool) {
    page.heading(&match ranks {
        1 => rank.host.clone(),
        _ => format!("{}, rank {} of {ranks}", rank.host, rank.rank),
    });
    let plugin = rank.plugin.as_ref().map_or("no plugin".into(), |plugin| {
        format!(
            "{} from {} (table v{})",
            plugin.name, plugin.path, plugin.table
        )
    });
    let transport = format!(
        "{}, policy {}, {}{}",
        rank.transport,
        rank.policy,
        counted(rank.lanes, "lane"),
        if rank.lanes_on_demand {
            " when busy"
        } else {
            ""
        }
    );
    let limits = rank.limits;
    let queue_pairs = limits
        .queue_pairs
        .map(|count| format!(", {count} queue pairs"));
    let system = format!(
        "{} descriptors, {} ports{}",
        limits.descriptors,
        limits.ports,
        queue_pairs.unwrap_or_default()
    );
    let budget = format!(
        "{} extra lanes for each NIC, while there are under {} in all",
        limits.extra_lanes, limits.lanes
    );
    let limit = rank
        .locked_memory_limit
        .map(|bytes| format_size(bytes as usize));
    let facts = [
        (format!("{} would use", rank.library), plugin),
        ("Transport".into(), transport),
        (
            "Set-up over".into(),
            rank.setup_interface.clone().unwrap_or("nothing".into()),
        ),
        ("Limits".into(), system),
        ("Lane budget".into(), budget),
        ("Locked memory".into(), limit.unwrap_or("unlimited".into())),
        (
            "GPU".into(),
            rank.gpu.clone().unwrap_or("none found".into()),
        ),
    ];
    page.table(facts.map(|(label, fact)| [label, fact]));

    if !rank.devices.is_empty() {
        page.0.push('\n');
        let header = [
            "Device",
            "Link",
            "Speed",
            "MTU",
            "Address",
            "GPUDirect",
            "State",
        ]
        .map(String::from);
        page.table(
            [header]
                .into_iter()
                .chain(rank.devices.iter().map(device_row)),
        );
    }
    if let Some(view) = rank.nccl_view.as_ref().filter(|it| !it.devices.is_empty()) {
        page.paragraph("  ", &view.to_string());
    }
    for sentence in rank.devices.iter().filter_map(about_standbys) {
        page.paragraph("  ", &sentence);
    }
    let choices = rank.devices.iter().filter(|device| device.used);
    let choices: Vec<_> = choices
        .filter_map(|device| Some((device, (device.gid_index?, device.gid_reason.as_ref()?))))
        .collect();
    for alike in choices.chunk_by(|a, b| a.1 == b.1 && !verbose) {
        let (device, (index, reason)) = alike[0];
        let names = list(alike.iter().map(|(device, _)| &device.name));
        page.paragraph("  ", &format!("GID {index} on {names}: {reason}."));
        if verbose {
            page.paragraph("    ", &device.gid_table.join(", "));
        }
    }

    let settings = rank
        .settings
        .iter()
        .filter(|setting| verbose || setting.source.is_some());
    let rows = settings.map(|setting| {
        let source = setting.source.clone().unwrap_or("default".into());
        [setting.name.clone(), source, setting.value.clone()]
    });
    let rows: Vec<_> = rows.collect();
    if !rows.is_empty() {
        page.0.push('\n');
        page.table(
            [["Setting", "From", "In effect"].map(String::from)]
                .into_iter()
                .chain(rows),
        );
    }
}

fn about_standbys(device: &Device) -> Option<String> {
    let name = &device.name;
    if let Some(why) = &device.why_no_standby {
        return Some(format!("{name} has no standby, since {why}."));
    }
    let all = list(device.standbys.iter().map(|it| &it.name));
    let far = device.standbys.iter().filter(|it| !it.may_write_to_gpu);
    let far = Vec::from_iter(
        far.map(|it| &it.name)
            .filter(|_| device.peer_memory || device.dma_buf),
    );
    let limit = match far.len() {
        0 => String::new(),
        count if count == device.standbys.len() => {
            " Receiving into GPU memory, it has none unless NCCL_PROTO=^LL128.".into()
        }
        _ => format!(
            " Only with NCCL_PROTO=^LL128 may {} receive into GPU memory.",
            list(far)
        ),
    };
    (!device.standbys.is_empty()).then(|| format!("Standing by for {name}: {all}.{limit}"))
}

fn device_row(device: &Device) -> [String; 7] {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let address = device.address.map(|address| address.to_string());
    let gpu_direct = match (device.peer_memory, device.dma_buf) {
        _ if !device.used => "-",
        (true, true) => "peer memory, dma-buf",
        (true, false) => "peer memory",
        (false, true) => "dma-buf",
        (false, false) => "no",
    };
    [
        device.name.clone(),
        device.link_layer.into(),
        or_dash(device.up.then(|| format_megabits(device.megabits))),
        or_dash(device.mtu.map(|mtu| mtu.to_string())),
        or_dash(
            device
                .lid
                .filter(|_| device.up)
                .map(|lid| format!("LID {lid}"))
                .or(address),
        ),
        gpu_direct.into(),
        device.why_unused.clone().unwrap_or("in use".into()),
    ]
}

fn risen(nic: &ProbedNic) -> String {
    let mut counters: Vec<_> = nic.counters.iter().collect();
    counters.sort_by_key(|&(_, rise)| std::cmp::Reverse(rise));
    list(
        counters
            .into_iter()
            .map(|(name, rise)| format!("{name} +{rise}")),
    )
}

fn describe_probe(page: &mut Page, probe: &ProbeReport, verbose: bool) {
    page.heading(&format!(
        "Probed {} of {} directed pairs of {} on {}: {} each, {}, {:.1} s",
        probe.pairs_probed,
        probe.pairs,
        counted(probe.nics.len(), "NIC"),
        counted(probe.machines, "machine"),
        counted(probe.flows_per_pair, "flow"),
        counted(probe.rounds, "round"),
        probe.seconds
    ));
    let mut nics: Vec<_> = probe.nics.iter().collect();
    if !verbose && nics.len() > NICS_SHOWN {
        nics.sort_by_key(|nic| nic.sent_bytes_per_second.min(nic.received_bytes_per_second));
        nics.truncate(NICS_SHOWN / 2);
    }
    let title = if nics.len() < probe.nics.len() {
        "Slowest NICs"
    } else {
        "NIC"
    };
    let rate = |rate: Option<u64>| rate.map_or("-".into(), |rate| format_rate(rate as f64));
    let rows = nics.into_iter().map(|nic| {
        [
            nic.nic.to_string(),
            rate(nic.sent_bytes_per_second),
            rate(nic.received_bytes_per_second),
            risen(nic),
        ]
    });
    let header = [title, "Sent", "Received", "Counters that rose"].map(String::from);
    page.table([header].into_iter().chain(rows));
}

fn describe_finding(page: &mut Page, finding: &Finding, report: &Report) {
    const INDENT: &str = "         ";
    page.0.push('\n');
    let lead = format!("{:9}", format!("{:?}", finding.severity).to_uppercase());
    page.paragraph(&lead, &format!("{}.", finding.summary));
    let is_particular =
        finding.flows.is_empty() && (1..report.ranks.len()).contains(&finding.ranks.len());
    if is_particular {
        let hosts = distinct(finding.ranks.iter().map(|&rank| &report.ranks[rank].host));
        page.paragraph(
            &format!("{INDENT}Where: "),
            &format!("{} on {}", name_ranks(&finding.ranks), list(hosts)),
        );
    }
    let mut involved: Vec<&NicName> = finding.nics.iter().collect();
    for flow in &finding.flows {
        page.paragraph(
            &format!("{INDENT}Flow: "),
            &format!("{} to {}: {}", flow.from.nic, flow.to.nic, fate(flow)),
        );
        page.paragraph(&format!("{INDENT}      "), &route(flow));
        involved.extend([&flow.from.nic, &flow.to.nic]);
    }
    let probed = report.probe.iter().flat_map(|probe| &probe.nics);
    for nic in probed.filter(|nic| involved.contains(&&nic.nic) && !nic.counters.is_empty()) {
        page.paragraph(
            &format!("{INDENT}Counters: "),
            &format!("{}: {}", nic.nic, risen(nic)),
        );
    }
    page.paragraph(&format!("{INDENT}Remedy: "), &finding.remedy);
}

fn route(flow: &Witness) -> String {
    let end = |end: &FlowEnd| match (end.lid, end.address, end.port) {
        (Some(lid), ..) => format!("LID {lid}"),
        (None, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
        (None, Some(address), None) => address.to_string(),
        (None, None, _) => "no address".into(),
    };
    let label = flow
        .flow_label
        .map(|label| format!(", flow label {label:#07x}"));
    format!(
        "{} {} > {}{}",
        flow.protocol,
        end(&flow.from),
        end(&flow.to),
        label.unwrap_or_default()
    )
}

fn fate(flow: &Witness) -> String {
    let rate = flow.bytes_per_second.map(|rate| format_rate(rate as f64));
    let retransmits = flow
        .retransmits
        .map(|number| counted(number as usize, "retransmit"));
    list(
        [rate, retransmits, flow.failure.clone()]
            .into_iter()
            .flatten(),
    )
}

#[cfg(test)]
mod tests {
    use super::super::devices::tests::healthy;
    use super::*;

    #[test]
    fn a_machine_is_named_once_however_the_ranks_are_dealt() {
        let mut ranks = [0, 1, 2, 0, 1, 2].map(healthy);
        for rank in [0, 1, 3, 4] {
            ranks[rank].survey.locked_memory_limit = Some(1 << 20);
        }
        let text = render(&Report::new(&ranks, None, Severity::Warning), false);
        assert!(text.contains("ranks 0-1, 3-4 on node0, node1\n"), "{text}");
    }
}
