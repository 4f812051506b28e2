//! canadensis, on drivers that cost as little as ours.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddrV4};

use canadensis_can::driver::{ReceiveDriver, TransmitDriver};
use canadensis_can::{CanId, CanNodeId, CanReceiver, CanTransmitter, Frame, Mtu};
use canadensis_core::session::SessionDynamicMap;
use canadensis_core::subscription::Subscription;
use canadensis_core::time::{Clock, MicrosecondDuration32, Microseconds32};
use canadensis_core::transfer::{Header, MessageHeader, Transfer};
use canadensis_core::transport::{Receiver, TransferId, Transmitter, Transport};
use canadensis_core::{OutOfMemoryError, Priority, SubjectId, nb};
use canadensis_udp::driver::UdpSocket;
use canadensis_udp::{UdpNodeId, UdpReceiver, UdpSessionData, UdpTransferId, UdpTransmitter};

use crate::memory::{PAUSE, Recording, SUBJECT};
use crate::{Bus, Case};

struct Time(u32);

impl Clock for Time {
    fn now(&mut self) -> Microseconds32 {
        Microseconds32::from_ticks(self.0)
    }
}

/// Drops what it sends, and receives the frames of one recorded transfer.
#[derive(Default)]
struct Driver {
    recording: Recording,
    transfer: usize,
    frame: usize,
}

impl Driver {
    fn next(&mut self) -> nb::Result<&[u8], Infallible> {
        self.frame += 1;
        self.recording[self.transfer]
            .get(self.frame - 1)
            .map(Vec::as_slice)
            .ok_or(nb::Error::WouldBlock)
    }
}

impl UdpSocket for Driver {
    type Error = Infallible;

    fn local_addr(&self) -> Result<SocketAddrV4, Infallible> {
        Ok(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))
    }

    fn join_multicast_v4(&mut self, _: &Ipv4Addr, _: &Ipv4Addr) -> Result<(), Infallible> {
        Ok(())
    }

    fn leave_multicast_v4(&mut self, _: &Ipv4Addr, _: &Ipv4Addr) -> Result<(), Infallible> {
        Ok(())
    }

    fn send_to(&mut self, data: &[u8], _: SocketAddrV4) -> Result<usize, Infallible> {
        Ok(black_box(data).len())
    }

    fn recv(&mut self, buffer: &mut [u8]) -> nb::Result<usize, Infallible> {
        self.next().inspect(|frame| buffer[..frame.len()].copy_from_slice(frame)).map(<[u8]>::len)
    }
}

impl TransmitDriver<Time> for Driver {
    type Error = Infallible;

    fn try_reserve(&mut self, _: usize) -> Result<(), OutOfMemoryError> {
        Ok(())
    }

    fn transmit(&mut self, frame: Frame, _: &mut Time) -> nb::Result<Option<Frame>, Infallible> {
        black_box(&frame);
        Ok(None)
    }

    fn flush(&mut self, _: &mut Time) -> nb::Result<(), Infallible> {
        Ok(())
    }
}

impl ReceiveDriver<Time> for Driver {
    type Error = Infallible;

    fn receive(&mut self, clock: &mut Time) -> nb::Result<Frame, Infallible> {
        let (id, data) = self.next()?.split_first_chunk().unwrap();
        Ok(Frame::new(clock.now(), CanId::try_from(u32::from_le_bytes(*id)).unwrap(), data))
    }

    fn apply_filters<S: IntoIterator<Item = Subscription>>(&mut self, _: Option<CanNodeId>, _: S) {}

    fn apply_accept_all(&mut self) {}
}

pub fn send(bus: Bus, payload: &[u8]) -> Case {
    let can = |mtu| {
        sender(CanTransmitter::<Time, Driver>::new(mtu), CanNodeId::from_truncating(9), payload)
    };
    match bus {
        Bus::Udp => sender(
            UdpTransmitter::<Driver, 1432>::new(9382),
            UdpNodeId::try_from(9u16).unwrap(),
            payload,
        ),
        Bus::Can => can(Mtu::Can8),
        Bus::Fd => can(Mtu::CanFd64),
    }
}

fn sender<T>(
    mut transmitter: T,
    source: <T::Transport as Transport>::NodeId,
    payload: &[u8],
) -> Case
where
    T: Transmitter<Time, Driver = Driver, Transport: Transport<Priority = Priority>> + 'static,
{
    let (payload, mut driver, subject) =
        (payload.to_vec(), Driver::default(), SubjectId::from_truncating(SUBJECT));
    let mut id = <T::Transport as Transport>::TransferId::default();
    Box::new(move || {
        id = id.clone().increment();
        let (timestamp, priority, source) =
            (Time(1000).now(), Priority::Nominal, Some(source.clone()));
        let header = Header::Message(MessageHeader {
            timestamp,
            transfer_id: id.clone(),
            priority,
            subject,
            source,
        });
        transmitter
            .push(
                Transfer { header, loopback: false, payload: black_box(&payload[..]) },
                &mut Time(0),
                &mut driver,
            )
            .is_ok()
    })
}

pub fn receive(bus: Bus, size: usize, recording: &Recording) -> Case {
    type Sessions = SessionDynamicMap<UdpNodeId, UdpTransferId, UdpSessionData>;
    match bus {
        Bus::Udp => receiver(
            UdpReceiver::<Time, Sessions, Driver, 1432>::new(None, Ipv4Addr::LOCALHOST),
            size,
            recording,
        ),
        Bus::Can | Bus::Fd => {
            receiver(CanReceiver::<Time, Driver>::new_anonymous(), size, recording)
        }
    }
}

fn receiver(
    mut receiver: impl Receiver<Time, Driver = Driver> + 'static,
    size: usize,
    recording: &Recording,
) -> Case {
    let (mut driver, mut time) =
        (Driver { recording: recording.clone(), ..Driver::default() }, Time(0));
    receiver
        .subscribe_message(
            SubjectId::from_truncating(SUBJECT),
            size,
            MicrosecondDuration32::secs(2),
            &mut driver,
        )
        .unwrap();
    Box::new(move || {
        let mut delivered = 0;
        while driver.frame < driver.recording[driver.transfer].len() {
            delivered += receiver
                .receive(&mut time, &mut driver)
                .unwrap()
                .map_or(0, |transfer| black_box(&transfer).payload.len());
        }
        (driver.transfer, driver.frame) = (driver.transfer + 1, 0);
        if driver.transfer == driver.recording.len() {
            (driver.transfer, time.0) = (0, time.0.wrapping_add(PAUSE.as_micros() as u32));
        }
        delivered >= size
    })
}
