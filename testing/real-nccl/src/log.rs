//! What NCCL has said in one process.

/// All that the process wrote, with NCCL at `NCCL_DEBUG=INFO`.
pub struct Log(pub String);

impl Log {
    /// NCCL's and braid's.
    pub fn warnings(&self) -> Vec<&str> {
        self.after(" NCCL WARN ").collect()
    }

    /// The network of each connection, in the order of the log.
    pub fn carriers(&self) -> impl Iterator<Item = &str> {
        let routes = self.after(" via NET/");
        routes.filter_map(|route| route.split('/').next())
    }

    /// What NCCL has made of the machine: the PCI tree with its speeds, the paths and patterns that
    /// it has found, its channels, and the device of each connection. The network's name is left out.
    pub fn view_of_machine(&self) -> Vec<String> {
        const MARKS: [&str; 7] = [
            "=== System",
            "+ PCI[",
            "+ NET[",
            "Pattern ",
            " : NET/",
            " coll channels",
            " via NET/",
        ];
        let net = format!("via NET/{}/", self.carriers().next().unwrap_or_default());
        let (mut routes, view): (Vec<_>, _) = (self.after(" NCCL INFO "))
            .filter(|line| MARKS.iter().any(|mark| line.contains(mark)))
            .map(|line| line.replace(&net, "via NET/"))
            .partition(|line| line.contains(" via "));
        // Several threads make connections.
        routes.sort();
        [view, routes].concat()
    }

    /// All but NCCL's lines of information, for the report of a failure.
    pub fn remarks(&self) -> String {
        const MOST: usize = 60;
        let is_remark = |line: &&str| !line.is_empty() && !line.contains(" NCCL INFO ");
        let remarks: Vec<_> = self.0.lines().filter(is_remark).collect();
        remarks[remarks.len().saturating_sub(MOST)..].join("\n")
    }

    fn after(&self, mark: &'static str) -> impl Iterator<Item = &str> {
        let lines = self.0.lines();
        lines.filter_map(move |line| Some(line.split_once(mark)?.1))
    }
}
