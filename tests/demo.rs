//! The demo runs in real time, so it has the machine to itself.

mod common;

#[test]
fn the_demo_verifies_all_that_it_sends() {
    let flows = common::command::twinlane("demo --json").wait().success().json();
    let verified: Vec<_> =
        flows.as_array().unwrap().iter().map(|flow| flow["verified"].as_u64().unwrap()).collect();
    assert_eq!(verified, [300, 288_000, 300]);
    assert_eq!(
        (&flows[0]["sender_copies"], &flows[0]["receiver_copies"]),
        (&0.0.into(), &0.0.into())
    );
}
