//! Target infos: MXL's, ours, and those that do not suit.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use twinlane::mxl::{Binding, Initiator, Provider, Target, TargetInfo};
use twinlane_media::fabric::socket_address;

use crate::common::*;
use crate::rig::*;

/// The flows of MXL's samples, by their name there.
const SAMPLE_FLOWS: [(&str, &str); 2] = [("v210", SMALL), ("audio", "audio2")];

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn mxls_target_infos_print_back_and_parse_however_they_were_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for provider in [Provider::Tcp, Provider::Shm] {
        for json in SAMPLE_FLOWS.map(|(flow, _)| sample_info(provider, flow)) {
            let (info, base64) =
                (json.parse::<TargetInfo>().unwrap(), BASE64_STANDARD.encode(&json));
            assert_eq!((&info.to_string(), &info.to_base64()), (&json, &base64));
            let lines = base64.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap());
            let wrapped = lines.collect::<Vec<_>>().join("\r\n");
            let indented = json.replace(',', ",\r\n  ");
            let extended = json.replacen('{', r#"{"later":[1],"#, 1);
            for text in [json, base64, wrapped, indented, extended] {
                assert_eq!(text.parse::<TargetInfo>().unwrap(), info);
                let marked = format!("\u{feff}{text}\r\n");
                let utf16 = [u16::to_le_bytes, u16::to_be_bytes]
                    .map(|order| marked.encode_utf16().flat_map(order).collect());
                for bytes in [text.into_bytes(), marked.into_bytes()].into_iter().chain(utf16) {
                    fs::write(&file, bytes).unwrap();
                    assert_eq!(TargetInfo::read(&file).unwrap(), info);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn bad_target_infos_name_the_cause() {
    let json = sample_info(Provider::Tcp, "v210");
    for (text, cause) in [
        (" \n".into(), "is empty"),
        (json[..100].into(), "EOF"),
        (BASE64_STANDARD.encode(&json[..100]), "EOF"),
        ("info.json".into(), "neither JSON nor base64"),
        (json.replace("regions", "areas"), "missing field `regions`"),
        (json.replace("tcp", "udp"), "efa, verbs, tcp or shm"),
        (json.replace("\"10240\"", "10240"), "expected a string"),
        (json.replace("10240", "10k"), "\"10k\""),
        (json.replace("AgCj", "?"), "fabricAddress"),
        ("A".repeat(17 << 20), "longer than"),
    ] {
        let error = text.parse::<TargetInfo>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}: no {cause}");
    }
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_target_infos_have_the_shape_of_mxls() {
    let shape = |info: &TargetInfo| {
        let regions = info.regions.iter().map(|region| (region.len, region.addr == 0));
        let address = socket_address(&info.fabric_address).map(|address| address.ip());
        let kind = (info.provider, info.address_format, address);
        (kind, info.bounce_buffer_info, regions.collect::<Vec<_>>())
    };
    let domain = domain(100);
    for (flow, preset) in SAMPLE_FLOWS {
        for (provider, node) in [(Provider::Tcp, "127.0.0.1"), (Provider::Shm, "mxl-local")] {
            let service = (provider == Provider::Shm).then(|| std::process::id().to_string());
            let (node, name) = (Some(node.into()), service.clone());
            let binding = Binding { provider: Some(provider), node, service, ..Binding::default() };
            let target = Target::new(domain.preset(preset), &binding).unwrap();
            let theirs = sample_info(provider, flow).parse().unwrap();
            assert_eq!(shape(target.info()), shape(&theirs));
            if let Some(name) = name {
                let address = format!("fi_ns://mxl-local:{name}\0");
                assert_eq!(target.info().fabric_address, address.as_bytes());
            }
        }
    }
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn a_target_for_another_flow_or_provider_is_refused() {
    let domain = domain(100);
    for (preset, flow, provider, cause) in [
        (VIDEO, "v210", None, "grains are of 2048 bytes"),
        (SMALL, "audio", None, "it is for audio"),
        ("audio2", "v210", None, "it is for grains"),
        ("audio7", "audio", None, "not for 7 channels"),
        (SMALL, "v210", Some(Provider::Shm), "its provider is tcp"),
    ] {
        let (writer, info) = (domain.preset(preset), sample_info(Provider::Tcp, flow));
        let (reader, binding) =
            (domain.reader(writer.info().id).unwrap(), Binding { provider, ..Binding::default() });
        let error = Initiator::new(reader, info.parse().unwrap(), &binding).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}: no {cause}");
    }
}
