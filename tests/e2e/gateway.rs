//! A gRPC client plays the gateway against the real `berth serve`, with a script as the supervisor.

use std::time::Duration;

use nix::sys::signal::{SIGKILL, SIGTERM};
use tonic::transport::Channel;
use tonic::{Code, Streaming};

use self::proto::compute_driver_client::ComputeDriverClient;
use self::proto::watch_event::Payload;
use self::proto::*;
use crate::harness::*;

mod proto {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("openshell.compute.v1");
}

/// Tells the gateway what it has found, through the endpoint that it was given.
const SUPERVISOR: &str = r#"#!/bin/sh
echo boot >>/sandbox/boots; sync
echo $(hostname) $(cat $OPENSHELL_SANDBOX_TOKEN_FILE) $(stat -c '%a %U' $OPENSHELL_SANDBOX_TOKEN_FILE /sandbox) $(nproc) $MINE $(wc -l </sandbox/boots) |
    nc 127.0.0.1 ${OPENSHELL_ENDPOINT##*:}
exec sleep 9999
"#;

struct Gateway {
    home: Home,
    endpoint: std::net::TcpListener,
}

impl Gateway {
    fn new() -> Self {
        let home = Home::new();
        private_network(&home);
        home.write("supervisor", SUPERVISOR);
        home.shell("chmod +x supervisor; berth serve --install drivers").ok();
        Self { home, endpoint: std::net::TcpListener::bind("127.0.0.1:17670").unwrap() }
    }

    async fn driver(&self, settings: &[(&str, &str)]) -> (Running, ComputeDriverClient<Channel>) {
        let flags = "--bind-socket driver.sock --log-level info --openshell-endpoint http://127.0.0.1:17670 --state-dir state --default-image builtin \
            --krun-log-level 1 --vcpus 1 --mem-mib 256 --overlay-disk-mib 64 --expected-peer-pid";
        let mut command = self.home.tool(self.home.path("drivers/openshell-driver-vm"));
        command
            .args(flags.split_whitespace())
            .arg(std::process::id().to_string())
            .env("BERTH_SUPERVISOR", "supervisor");
        let (driver, socket) = (command.envs(settings.iter().copied()).start(), self.home.path("driver.sock"));
        eventually("the driver listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        (driver, ComputeDriverClient::connect(format!("unix://{}", socket.display())).await.unwrap())
    }

    fn supervisor_says(&self) -> String {
        let patience = nix::sys::time::TimeVal::new(200, 0);
        nix::sys::socket::setsockopt(&self.endpoint, nix::sys::socket::sockopt::ReceiveTimeout, &patience).unwrap();
        let line = std::io::BufRead::lines(std::io::BufReader::new(self.endpoint.accept().unwrap().0)).next();
        line.and_then(Result::ok)
            .unwrap_or_else(|| panic!("{}", self.home.shell("berth events $(ls home/sandboxes)").ok()))
    }
}

fn request(id: &str, change: impl FnOnce(&mut Spec)) -> OneSandbox {
    let environment = [("MINE", "mine"), ("OPENSHELL_SANDBOX_TOKEN_FILE", "/etc/passwd")]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    let mut spec =
        Spec { sandbox_token: "t0ken".into(), environment, template: Some(Template::default()), ..Spec::default() };
    change(&mut spec);
    OneSandbox {
        sandbox: Some(DriverSandbox {
            id: id.into(),
            name: "demo".into(),
            spec: Some(spec),
            ..DriverSandbox::default()
        }),
    }
}

fn by_id(id: &str) -> Selector {
    Selector { sandbox_id: id.into(), ..Selector::default() }
}

/// Reads up to the event with this reason, and returns its message.
async fn until(watch: &mut Streaming<WatchEvent>, reason: &str) -> String {
    loop {
        let (found, message) = match watch.message().await.unwrap().unwrap().payload.unwrap() {
            Payload::Sandbox(one) => one
                .sandbox
                .and_then(|sandbox| sandbox.status?.conditions.pop())
                .map(|it| (it.reason, it.message))
                .unwrap(),
            Payload::PlatformEvent(event) => event.event.map(|it| (it.reason, it.message)).unwrap(),
            Payload::Deleted(selector) => ("deleted".into(), selector.sandbox_id),
        };
        if found == reason {
            return message;
        }
        assert!(!found.ends_with("Failed"), "{message}");
    }
}

#[test]
fn a_sandbox_goes_through_the_gateways_whole_sequence() {
    let gateway = Gateway::new();
    block_on(async {
        let (driver, mut client) = gateway.driver(&[("BERTH_METRICS", "127.0.0.1:9464")]).await;
        assert!(
            client
                .get_capabilities(CapabilitiesRequest::default())
                .await
                .unwrap()
                .into_inner()
                .gateway_manages_lifecycle
        );
        let mut watch = client.watch_sandboxes(Nothing {}).await.unwrap().into_inner();
        let two_cpus = |spec: &mut Spec| {
            spec.template.as_mut().unwrap().resources =
                Some(Resources { cpu_limit: "1500m".into(), ..Resources::default() })
        };
        client.create_sandbox(request("a", two_cpus)).await.unwrap();
        assert_eq!(client.create_sandbox(request("a", |_| {})).await.unwrap_err().code(), Code::AlreadyExists);
        for reason in ["Scheduled", "Pulled", "Started", "Running"] {
            until(&mut watch, reason).await;
        }
        assert_eq!(gateway.supervisor_says(), "demo t0ken 600 root 755 sandbox 2 mine 1");
        assert!(gateway.home.shell("curl -s 127.0.0.1:9464").ok().contains("berth_boot_seconds_count 1"));
        client.stop_sandbox(by_id("a")).await.unwrap();
        until(&mut watch, "ComputeStopped").await;
        driver.signal(SIGTERM);
        let log = driver.finish();
        assert!(log.code == 0 && log.err.contains("serving") && !log.err.contains("t0ken"));

        let (driver, mut client) = gateway.driver(&[]).await;
        let mut watch = client.watch_sandboxes(Nothing {}).await.unwrap().into_inner();
        until(&mut watch, "ComputeStopped").await;
        client.start_sandbox(by_id("a")).await.unwrap();
        assert!(gateway.supervisor_says().ends_with(" 2"));
        drop(driver);
        eventually("none outlives the driver", || gateway.home.json("ps -a")[0]["state"] == "stopped");

        let keep = [("BERTH_KEEP_RUNNING", "true")];
        let (driver, _) = gateway.driver(&keep).await;
        assert!(gateway.supervisor_says().ends_with(" 3"));
        driver.signal(SIGKILL);
        driver.finish();
        let (_driver, mut client) = gateway.driver(&keep).await;
        let mut watch = client.watch_sandboxes(Nothing {}).await.unwrap().into_inner();
        until(&mut watch, "Running").await;
        let running = gateway.home.json("ps -a")[0].clone();
        assert_eq!(running["generation"], 3);
        signal(running["vmm_pid"].as_i64().unwrap(), SIGKILL);
        assert!(until(&mut watch, "ProcessExited").await.contains("the vmm was killed"));
        assert!(client.delete_sandbox(by_id("a")).await.unwrap().into_inner().deleted);
        until(&mut watch, "deleted").await;
        assert!(!client.delete_sandbox(by_id("a")).await.unwrap().into_inner().deleted);
    });
    gateway.home.assert_nothing_left();
}

#[test]
fn refusals_have_the_contracts_codes() {
    let gateway = Gateway::new();
    block_on(async {
        let (driver, mut client) = gateway.driver(&[]).await;
        let gpu = request("a", |spec| spec.resource_requirements = Some(Requirements { gpu: Some(Nothing {}) }));
        assert_eq!(client.validate_sandbox_create(gpu).await.unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(client.create_sandbox(request("../a", |_| {})).await.unwrap_err().code(), Code::InvalidArgument);
        assert_eq!(client.get_sandbox(by_id("a")).await.unwrap_err().code(), Code::NotFound);
        assert!(
            client
                .get_capabilities(CapabilitiesRequest { gateway: Some(vec![]) })
                .await
                .unwrap_err()
                .message()
                .contains("0.1")
        );
        gateway.home.run("serve --grpc-endpoint x").refused(&["0.1"]);
        assert_ne!(gateway.home.shell("curl -s --http2-prior-knowledge --unix-socket driver.sock http://x/").code, 0);

        let mut watch = client.watch_sandboxes(Nothing {}).await.unwrap().into_inner();
        client
            .create_sandbox(request("a", |spec| spec.template.as_mut().unwrap().image = "127.0.0.1:1/nothing".into()))
            .await
            .unwrap();
        assert!(until(&mut watch, "ProvisioningFailed").await.contains("127.0.0.1:1/nothing"));
        std::fs::remove_file(gateway.home.path("supervisor")).unwrap();
        client.create_sandbox(request("b", |_| {})).await.unwrap();
        assert!(until(&mut watch, "ProvisioningFailed").await.contains("BERTH_SUPERVISOR"));

        let shortage = starve(driver.0.id().into());
        let mut late = ComputeDriverClient::connect(format!("unix://{}", gateway.home.path("driver.sock").display()))
            .await
            .unwrap();
        let mut list = std::pin::pin!(late.list_sandboxes(Nothing {}));
        assert!(tokio::time::timeout(Duration::from_millis(500), &mut list).await.is_err());
        drop(shortage);
        assert_eq!(list.await.unwrap().into_inner().sandboxes.len(), 2);
    });
}

#[test]
fn a_driver_killed_at_any_moment_leaves_no_orphan() {
    let gateway = Gateway::new();
    block_on(async {
        for moment in 0..scale(7, 12) as u32 {
            let pause = Duration::from_micros(300) * 3_u32.pow(moment % 9);
            let (driver, mut client) = gateway.driver(&[]).await;
            let _ = tokio::join!(client.create_sandbox(request("a", |_| {})), async {
                (tokio::time::sleep(pause).await, drop(driver))
            });
            let (driver, mut client) = gateway.driver(&[]).await;
            let _ = tokio::join!(client.delete_sandbox(by_id("a")), async {
                (tokio::time::sleep(pause / 9).await, drop(driver))
            });
            let (driver, mut client) = gateway.driver(&[]).await;
            client.delete_sandbox(by_id("a")).await.unwrap();
            assert!(client.list_sandboxes(Nothing {}).await.unwrap().into_inner().sandboxes.is_empty());
            drop(driver);
            gateway.home.assert_nothing_left();
        }
    });
}
