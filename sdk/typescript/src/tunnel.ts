import type { Socket } from "node:net";
import type { Api } from "./api.js";
import { protocolError } from "./errors.js";
import { segment } from "./wire.js";

export async function openTunnel(sandbox: Api, port: number, signal: AbortSignal | undefined): Promise<Socket> {
  let tunnel: Socket | undefined;
  const onUpgrade = (socket: Socket) => {
    socket.allowHalfOpen = true;
    tunnel = socket;
  };
  const call = { headers: { connection: "Upgrade", upgrade: "tcp" }, signal, onUpgrade };
  const answer = await sandbox.retry(signal).until(() => sandbox.open("POST", `/tunnels${segment(`${port}`)}`, call));
  if (tunnel === undefined) {
    throw protocolError(`the server has opened no tunnel, and says ${await answer.text()}`, answer.status);
  }
  return tunnel;
}
