//! The machine's IP addresses, from the kernel's tables. No packet is sent to find them.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

fn table(name: &str) -> String {
    fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default()
}

/// Whether one of the machine's interfaces has this address, which is not loopback or link-local.
///
/// A test with `bind` would not do: under `ip_nonlocal_bind`, any address can be bound.
pub fn is_own(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => local_addresses(&table("fib_trie")).contains(&address),
        IpAddr::V6(address) => local_ipv6_addresses(&table("if_inet6")).contains(&address),
    }
}

pub fn detect() -> IpAddr {
    choose(&table("route"), &table("fib_trie"), &table("if_inet6"))
}

struct Route<'a> {
    interface: &'a str,
    network: Ipv4Addr,
    mask: Ipv4Addr,
    metric: u32,
}

fn parse_route(line: &str) -> Option<Route<'_>> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let address =
        |at: usize| Some(Ipv4Addr::from(u32::from_str_radix(fields.get(at)?, 16).ok()?.to_ne_bytes()));
    Some(Route {
        interface: fields.first()?,
        network: address(1)?,
        metric: fields.get(6)?.parse().ok()?,
        mask: address(7)?,
    })
}

/// In the trie, a line that says `host LOCAL` follows each of the machine's own addresses.
fn local_addresses(trie: &str) -> Vec<Ipv4Addr> {
    let mut addresses = Vec::new();
    let mut last: Option<Ipv4Addr> = None;
    for line in trie.lines().map(str::trim) {
        if let Some(address) = line.strip_prefix("|-- ") {
            last = address.parse().ok();
        } else if line == "/32 host LOCAL" {
            addresses.extend(last);
        }
    }
    addresses.retain(|address| !address.is_loopback() && !address.is_link_local());
    addresses
}

fn local_ipv6_addresses(table: &str) -> Vec<Ipv6Addr> {
    table
        .lines()
        .filter_map(|line| u128::from_str_radix(line.split(' ').next()?, 16).ok())
        .map(Ipv6Addr::from)
        .filter(|address| !address.is_loopback() && !address.is_unicast_link_local())
        .collect()
}

/// In order: an address on the interface of the default route, any other IPv4 one, a global IPv6 one, loopback.
fn choose(routes: &str, trie: &str, ipv6: &str) -> IpAddr {
    let routes: Vec<Route<'_>> = routes.lines().filter_map(parse_route).collect();
    let default = routes.iter().filter(|route| route.mask.is_unspecified()).min_by_key(|route| route.metric);
    let is_on_default_interface = |address: &&Ipv4Addr| {
        let holding = routes
            .iter()
            .filter(|route| !route.mask.is_unspecified() && **address & route.mask == route.network);
        holding
            .max_by_key(|route| route.mask)
            .zip(default)
            .is_some_and(|(own, default)| own.interface == default.interface)
    };
    let addresses = local_addresses(trie);
    if let Some(address) = addresses.iter().find(is_on_default_interface).or(addresses.first()) {
        return (*address).into();
    }
    local_ipv6_addresses(ipv6).first().map_or(Ipv4Addr::LOCALHOST.into(), |address| (*address).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_a_network_and_a_broadcast_address_are_not_the_machines_own() {
        let trie = " |-- 192.0.2.0\n  /24 link UNICAST\n |-- 192.0.2.5\n  /32 host LOCAL\n \
                    |-- 192.0.2.6\n  /32 link UNICAST\n |-- 192.0.2.255\n  /32 link BROADCAST\n";
        assert_eq!(local_addresses(trie), [Ipv4Addr::new(192, 0, 2, 5)]);
    }

    #[test]
    fn the_default_routes_interface_comes_first_and_loopback_last() {
        let route = |interface: &str, network: [u8; 4], mask: [u8; 4]| {
            let [network, mask] = [network, mask].map(u32::from_ne_bytes);
            format!("{interface}\t{network:08X}\t00000000\t0001\t0\t0\t0\t{mask:08X}\t0\t0\t0\n")
        };
        let routes = route("eth0", [0; 4], [0; 4])
            + &route("bridge", [172, 17, 0, 0], [255, 255, 0, 0])
            + &route("eth0", [192, 168, 1, 0], [255, 255, 255, 0]);
        let trie = ["127.0.0.1", "172.17.0.1", "192.168.1.5"]
            .map(|ip| format!(" |-- {ip}\n  /32 host LOCAL\n"))
            .concat();
        let ipv6 = "fe800000000000000000000000000001 02 40 20 80 eth0\nfd000000000000000000000000000005 02 40 00 80 eth0";
        let cases = [
            (choose(&routes, &trie, ipv6), "192.168.1.5"),
            (choose("", &trie, ipv6), "172.17.0.1"),
            (choose("", "", ipv6), "fd00::5"),
            (choose("", "", ""), "127.0.0.1"),
        ];
        for (chosen, expected) in cases {
            assert_eq!(chosen.to_string(), expected);
        }
    }
}
