//! Which member of one fused device talks to which of another.

use std::net::IpAddr;

use ipnet::IpNet;

/// IPv4 subnets are `v4_prefix` bits long, and IPv6 ones 64.
pub fn same_subnet(a: IpAddr, b: IpAddr, v4_prefix: u8) -> bool {
    IpNet::new(a, if a.is_ipv4() { v4_prefix } else { 64 }).is_ok_and(|subnet| subnet.contains(&b))
}

/// Pairs of a sender's and a receiver's member, which lanes take in turn. There is at least one.
///
/// Rails are often separate subnets with no route between them, so a member that shares a subnet
/// with some of the peer's talks only to those. The others talk among themselves.
pub fn pair_members(sender: &[IpAddr], receiver: &[IpAddr], v4_prefix: u8) -> Vec<[usize; 2]> {
    let swapped = sender.len() < receiver.len();
    let (more, fewer) = if swapped {
        (receiver, sender)
    } else {
        (sender, receiver)
    };
    let near = |a: IpAddr, b: IpAddr| same_subnet(a, b, v4_prefix);
    let is_stray =
        |address: IpAddr, others: &[IpAddr]| !others.iter().any(|&other| near(address, other));
    let mut uses = vec![0; fewer.len()];
    let pair = |(index, &address): (usize, &IpAddr)| {
        let suits = |&other: &usize| {
            near(address, fewer[other]) || is_stray(address, fewer) && is_stray(fewer[other], more)
        };
        let partner = (0..fewer.len())
            .filter(suits)
            .min_by_key(|&other| uses[other])?;
        uses[partner] += 1;
        Some(if swapped {
            [partner, index]
        } else {
            [index, partner]
        })
    };
    more.iter().enumerate().filter_map(pair).collect()
}
