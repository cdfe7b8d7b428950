//! The networks on which rows are measured.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ground {
    /// Verbs, on paths with these rates in MB/s.
    SoftFabric(&'static str),
    /// The same with a delay of so many microseconds each way.
    Delayed(&'static str, u64),
    /// The same as RoCE, with lanes hashed onto paths by the round's number.
    Hashed(&'static str),
    /// The same with a device for each end, whose firmware commands take 0.5 ms.
    Spines(&'static str),
    /// The same with four devices, of which three stand by.
    Cards(&'static str),
    /// The same with two devices, fused. Lanes alternate between them.
    Fused(&'static str),
    /// The same with one device, and the set-up socket between network namespaces.
    Apart(&'static str),
    /// TCP.
    Loopback,
    /// The same in a network namespace of its own.
    Isolated,
    /// TCP between network namespaces, on paths with these rates.
    Namespaces(&'static str),
    /// The same, with each stream on a path by chance.
    Routed(&'static str),
}

impl Ground {
    pub fn is_tcp(self) -> bool {
        matches!(
            self,
            Self::Loopback | Self::Isolated | Self::Namespaces(_) | Self::Routed(_)
        )
    }

    pub fn has_namespaces(self) -> bool {
        matches!(
            self,
            Self::Apart(_) | Self::Isolated | Self::Namespaces(_) | Self::Routed(_)
        )
    }

    pub fn members(self) -> usize {
        1 + usize::from(matches!(self, Self::Fused(_)))
    }

    pub fn paths(self) -> &'static str {
        match self {
            Self::SoftFabric(paths)
            | Self::Delayed(paths, _)
            | Self::Hashed(paths)
            | Self::Spines(paths)
            | Self::Cards(paths)
            | Self::Routed(paths)
            | Self::Fused(paths)
            | Self::Apart(paths)
            | Self::Namespaces(paths) => paths,
            Self::Loopback => "unlimited",
            // The path out of the namespace, which nothing takes.
            Self::Isolated => "1",
        }
    }

    pub fn rates(self) -> Vec<f64> {
        let rate = |text: &str| text.parse().unwrap_or(f64::INFINITY);
        self.paths().split(',').map(rate).collect()
    }
}
