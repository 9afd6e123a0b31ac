"""Logging in to NATS, TLS, least privilege, and keeping secrets and users' text in their place."""

import asyncio
import base64
import contextlib
import json
import logging
import os
import socket
import threading
import time
import traceback
from pathlib import Path

import nats as nats_py
import nkeys
import numpy as np
import pytest
import trustme

import kvbus
from kvbus import control, weights
from kvbus.config.settings import Settings
from kvbus.messages import codec, wire
from kvbus.messages.subjects import Subjects
from kvbus.tools.local.nats_server import NatsServer
from tests.support.fleet import Fleet, fails, hand_off
from tests.support.host import until
from tests.support.served import Site

SECRET = "s3cret-Xy"
SHIPPED = Path(__file__).parents[2] / "deploy" / "nats.conf"


def key_pair(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, kind, **times):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    unlimited = {"subs": -1, "data": -1, "payload": -1}
    claims = {"type": kind, "version": 2, **unlimited, "limits": {**unlimited, "conn": -1}}
    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims}
    header = {"typ": "JWT", "alg": "ed25519-nkey"}
    body |= {"iat": 1, **times}
    signed = b".".join(part(json.dumps(value).encode()) for value in (header, body))
    return (signed + b"." + part(issuer.sign(signed))).decode()


def login(kind, folder):
    """A server configuration, the options that get in, and options that don't."""
    user, stranger = key_pair(nkeys.PREFIX_BYTE_USER), key_pair(nkeys.PREFIX_BYTE_USER)

    def saved(name, text):
        (folder / name).write_text(text)
        return folder / name

    if kind == "token":
        options = [{"nats_token": SECRET + wrong} for wrong in ("", "!")]
        return f'authorization {{ token: "{SECRET}" }}', *options
    if kind == "password":
        options = [{"nats_user": "u", "nats_password": SECRET + wrong} for wrong in ("", "!")]
        return f'authorization {{ user: u, password: "{SECRET}" }}', *options
    if kind == "nkey":
        options = [
            {"nats_nkey": saved(str(id(k)), k.seed.decode() + "\n")} for k in (user, stranger)
        ]
        return f"authorization {{ users: [{{ nkey: {user.public_key.decode()} }}] }}", *options
    config, account = trusted_account(folder)
    files = (saved(str(id(k)), creds(account, user, k)) for k in (user, stranger))
    return config, *({"nats_creds": file} for file in files)


def trusted_account(folder):
    """A server configuration, and the key of an account that it trusts."""
    operator, account = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    (folder / "operator.jwt").write_text(jwt(operator, operator, "operator"))
    config = f"""
        operator: "{folder / "operator.jwt"}"
        resolver: MEMORY
        resolver_preload: {{ {account.public_key.decode()}: "{jwt(operator, account, "account")}" }}
    """
    return config, account


def creds(account, user, key, **times):
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, 'user', **times)}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{key.seed.decode()}\n"
        "------END USER NKEY SEED------\n"
    )


@pytest.mark.parametrize("kind", ["token", "password", "nkey", "creds"])
def test_each_way_to_log_in(server_binary, tmp_path, caplog, kind):
    caplog.set_level(logging.DEBUG)
    config, right, wrong = login(kind, tmp_path)
    with NatsServer(server_binary, config) as server, Fleet(server.url) as fleet:
        hand_off(*fleet.pair(**right))
        for options in (wrong, {}):
            with pytest.raises(kvbus.BusError, match="Authorization Violation") as raised:
                fleet.start("prefill", "p1", **options)
            assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert SECRET not in caplog.text + repr(Settings.resolve(right))


@pytest.mark.long
def test_an_expired_login_is_named_and_a_renewed_file_is_used(server_binary, tmp_path, caplog):
    config, account = trusted_account(tmp_path)
    user, file = key_pair(nkeys.PREFIX_BYTE_USER), tmp_path / "rank.creds"
    with NatsServer(server_binary, config) as server, Fleet(server.url) as fleet:
        file.write_text(creds(account, user, user, exp=int(time.time()) + 4))
        prefill = fleet.start("prefill", "p0", nats_creds=file)
        until(lambda: "Authorization Violation" in (prefill.health().reason or ""))
        assert "authentication expired" in caplog.text.lower()
        file.write_text("")  # as while it is being replaced
        until(lambda: "holds no NATS user key" in prefill.health().reason)
        file.write_text(creds(account, user, user), newline="\r\n")
        until(lambda: prefill.health().ready)


def test_credentials_may_be_in_the_url_percent_encoded(server_binary):
    with NatsServer(server_binary, 'authorization { user: u, password: "a/b@c,d" }') as server:
        url = f"nats://u:a%2Fb%40c,d@127.0.0.1:{server.port}"
        with Fleet(url) as fleet:
            hand_off(*fleet.pair())


@pytest.mark.parametrize(
    "url",
    [
        f"nats://{SECRET}@127.0.0.1:1",
        f"nats://u:{SECRET}@127.0.0.1:1",
        f"nats://u:1/{SECRET}@127.0.0.1:1",
        f"http://{SECRET}@127.0.0.1:1",
        f"nats://u:{SECRET}",
    ],
)
def test_a_url_that_fails_does_not_show_its_secret(url):
    with Fleet(url) as fleet, pytest.raises(kvbus.KVBusError) as raised:
        fleet.start("prefill", "p0")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert SECRET not in repr(Settings(nats=url))


def test_tls_with_a_client_certificate(server_binary, tmp_path):
    authority = trustme.CA()
    files = {name: tmp_path / f"{name}.pem" for name in ("ca", "other", "server", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    trustme.CA().cert_pem.write_to_path(files["other"])
    for name in ("server", "client"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[name])
    own = f'cert_file: "{files["server"]}", key_file: "{files["server"]}", ca_file: "{files["ca"]}"'
    with NatsServer(server_binary, f"tls {{ {own}, verify: true }}") as server:
        fleet = Fleet(server.url.replace("nats:", "tls:"))
        with fleet:
            hand_off(*fleet.pair(nats_tls_ca=files["ca"], nats_tls_cert=files["client"]))
            with pytest.raises(kvbus.BusError, match="certificate verify failed"):
                fleet.start("prefill", "p1", nats_tls_ca=files["other"])
            with pytest.raises(kvbus.BusError):
                fleet.start("prefill", "p1", nats_tls_ca=files["ca"])


@pytest.mark.parametrize("asked_by", ["scheme", "option"])
def test_asking_for_tls_sends_nothing_to_a_plain_server(own_nats, tmp_path, asked_by):
    heard = []

    def listen_in(listener):
        with listener.accept()[0] as client, socket.create_connection(address) as server:
            client.sendall(server.recv(65536))
            with contextlib.suppress(ConnectionResetError):
                heard.append(client.recv(65536))

    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    scheme, ca = ("tls", None) if asked_by == "scheme" else ("nats", tmp_path / "ca.pem")
    address = ("127.0.0.1", own_nats.port)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = threading.Thread(target=listen_in, args=[listener])
        relay.start()
        url = f"{scheme}://{SECRET}@127.0.0.1:{listener.getsockname()[1]}"
        with Fleet(url) as fleet, pytest.raises(kvbus.BusError, match="only plain text"):
            fleet.start("prefill", "p0", nats_tls_ca=ca)
        relay.join()
    assert not any(heard)


@pytest.fixture
def shipped(server_binary, monkeypatch):
    for user in ("rank", "metrics", "gateway", "operator"):
        monkeypatch.setenv(f"KVBUS_{user.upper()}_PASSWORD", f"{user}pass")
    with NatsServer(server_binary, SHIPPED.read_text()) as server, Fleet(server.url) as fleet:
        yield fleet


def test_the_shipped_configuration_lets_ranks_do_all_that_they_need(shipped):
    options = {"nats_user": "rank", "nats_password": "rankpass"}
    prefill, decode = shipped.pair(**options)
    hand_off(prefill, decode)
    with pytest.raises(kvbus.UsageError, match="already running"):
        shipped.start("prefill", "p0", **options)
    assert prefill.health().ready
    assert decode.health().ready


@pytest.mark.parametrize("user", ["metrics", "gateway", "operator"])
def test_the_other_users_cannot_pose_as_ranks(shipped, user):
    with pytest.raises(kvbus.BusError, match=r"NATS refused.*permissions violation"):
        shipped.start("prefill", "p0", nats_user=user, nats_password=f"{user}pass")


def test_operators_can_look_and_metrics_can_listen_but_neither_reads_inboxes(shipped):
    root = f"kvbus.{shipped.options['cluster']}"

    async def main():
        denied = asyncio.Queue()
        operator, metrics = [
            await nats_py.connect(
                shipped.options["nats"],
                user=user,
                password=f"{user}pass",
                error_cb=denied.put,
                inbox_prefix=f"{root}.operator",
            )
            for user in ("operator", "metrics")
        ]
        news = await metrics.subscribe(f"{root}.news.*")
        for client in (operator, metrics):
            await client.subscribe(f"{root}.rank.*")
            await client.publish(f"{root}.rank.0", b"")
        refusals = [str(await asyncio.wait_for(denied.get(), 60)) for _ in range(4)]
        shipped.start("prefill", "p0", nats_user="rank", nats_password="rankpass")
        question = codec.encode_packet(0, wire.Lookup("p0"))
        answers = [await news.next_msg(60), await operator.request(f"{root}.find.p0", question, 60)]
        for client in (operator, metrics):
            await client.close()
        return refusals, [codec.decode_packet(answer.data).body.phase for answer in answers]

    refusals, phases = asyncio.run(main())
    assert all("permissions violation" in text and ".rank." in text for text in refusals)
    assert phases == ["started", "serving"]


def test_the_shipped_configuration_lets_each_service_do_its_job_and_no_other(shipped):
    def login(user):
        return {"nats_user": user, "nats_password": f"{user}pass"}

    cluster = "default"  # the one whose weights an operator may offer
    with Site(shipped.options["nats"], cluster, **login("operator")) as site:
        metrics = site.serve("metrics", **login("metrics"))
        site.start("p0", "d0", gateway=login("gateway"), **login("rank"))
        assert (
            site.client().completions.create(model="synthetic", prompt="x").choices[0].text == "x"
        )
        new = {"embedding": np.ones((257, 32), np.float32)}
        with weights.Offer("step-1", new, **site.options, **login("operator")):
            assert site.control.send_all(control.UpdateWeights(source="step-1"), role="prefill").ok
        site.send("p0", control.SendWeights("d0"))
        assert site.send("d0", control.CheckWeights())["version"] == "1@step-1"
        until(lambda: metrics.scrape()("kvbus_transfers_total") == 2)
    for user in ("rank", "metrics", "gateway"):
        with pytest.raises(kvbus.BusError, match="permissions violation"):
            control.Client(nats=shipped.options["nats"], cluster=cluster, **login(user))


@pytest.mark.parametrize("user", ["rank", "metrics", "gateway"])
def test_only_an_operator_may_publish_a_command(shipped, user):
    subjects = Subjects("default")
    commands = [subjects.control("p0"), subjects.agent("prefill", "p0"), subjects.agents()]

    async def main():
        denied, login = asyncio.Queue(), {"user": user, "password": f"{user}pass"}
        client = await nats_py.connect(shipped.options["nats"], error_cb=denied.put, **login)
        if user == "rank":  # not even as the reply to a message that it has heard
            inbox = await client.subscribe(subjects.inbox(1))
            await client.publish(inbox.subject, reply=commands[0])
            await inbox.next_msg(60)
        for subject in commands:
            await client.publish(subject)
        refusals = [str(await asyncio.wait_for(denied.get(), 60)) for _ in commands]
        await client.close()
        return refusals

    for subject, refusal in zip(commands, asyncio.run(main()), strict=True):
        assert f'permissions violation for publish to "{subject}"' in refusal


def test_names_and_reasons_cannot_forge_a_log_line_or_drive_a_terminal(fleet, caplog):
    caplog.set_level(logging.INFO, "kvbus")
    nasty = "x\n\x1b[2J%s{0}\u202e"
    prefill, decode = fleet.start("prefill", nasty), fleet.start("decode", nasty)
    hand_off(prefill, decode, name=nasty)
    prefill.open(1)
    decode.open(1, nasty)
    prefill.abort(1, nasty + "\udc80" + "y" * 1_000_000)
    fails(1, "aborted", [r"x\n\x1b[2J%s{0}\u202e"], decode)
    error = decode.outcomes(1)[0]["error"]
    assert len(error) < 5000
    assert caplog.messages
    assert all(text.isprintable() for text in [error, *caplog.messages])
