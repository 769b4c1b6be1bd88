//! Brings the network interfaces up.
#![allow(unsafe_code, reason = "the interface ioctls have no safe wrapper")]

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const WIRE: &str = "eth0";

/// Brings up the loopback interface, and the first wired one, if there is one, with that address and route.
pub fn bring_up_network(own: Ipv4Addr, prefix_len: u8, gateway: Ipv4Addr) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let up = Setting { ifru_flags: libc::IFF_UP.try_into().map_err(io::Error::other)? };
    configure(&socket, "lo", libc::SIOCSIFFLAGS, up)?;
    match configure(&socket, WIRE, libc::SIOCSIFADDR, Setting { ifru_addr: address(own) }) {
        // A user's kernel may lack the driver.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(()),
        other => other?,
    }
    let mask = address((u32::MAX << (32 - prefix_len)).into());
    configure(&socket, WIRE, libc::SIOCSIFNETMASK, Setting { ifru_netmask: mask })?;
    // The host carries no IPv6, and its announcements would wake an idle guest. A kernel may lack it too.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{WIRE}/disable_ipv6"), "1");
    configure(&socket, WIRE, libc::SIOCSIFFLAGS, up)?;

    // SAFETY: all zeros is a valid `rtentry`.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = address(gateway);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request reads one `rtentry`, whose pointer to a device name is null.
    unsafe { ioctl(&socket, libc::SIOCADDRT, &route) }
}

type Setting = libc::__c_anonymous_ifr_ifru;

fn configure(socket: &OwnedFd, name: &str, request: libc::Ioctl, setting: Setting) -> io::Result<()> {
    let mut interface = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: setting };
    interface.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte.cast_signed());
    // SAFETY: each of the requests above reads one `ifreq`.
    unsafe { ioctl(socket, request, &interface) }
}

/// # Safety
///
/// The request must read one `T`, and no more.
unsafe fn ioctl<T>(socket: &OwnedFd, request: libc::Ioctl, argument: &T) -> io::Result<()> {
    // SAFETY: the caller has promised that.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, std::ptr::from_ref(argument)) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}
