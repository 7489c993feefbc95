import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

/** A loopback proxy that cuts each connection after a random number of bytes, in either direction. */
export class CuttingProxy {
  cuts = 0;
  /** The most bytes that one connection carries. */
  longestLife = Infinity;
  /** The URL of the server behind it. */
  target: string;
  readonly #server = createServer({ noDelay: true }, (client) => this.#carry(client));
  readonly #sockets = new Set<Socket>();
  #state: number;

  constructor(target: string, seed: number) {
    this.target = target;
    this.#state = seed;
  }

  /** Gives its own URL. */
  async listen(): Promise<string> {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    return `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
  }

  cutAll(): void {
    for (const socket of this.#sockets) {
      socket.destroy();
    }
  }

  close(): void {
    this.#server.close();
    this.cutAll();
  }

  #carry(client: Socket): void {
    const server = connect({ host: "127.0.0.1", port: Number(new URL(this.target).port), noDelay: true });
    const share = this.#random();
    const isAbrupt = this.#random() < 0.25;
    let carried = 0;
    let isCut = false;
    const forward = (from: Socket, to: Socket) => {
      this.#sockets.add(from);
      from.on("data", (data) => {
        if (isCut) {
          return;
        }
        const left = Math.max(Math.floor(share * this.longestLife) - carried, 0);
        carried += data.length;
        if (data.length > left) {
          isCut = true;
          this.cuts += 1;
          to.write(data.subarray(0, left), () => (isAbrupt ? client.resetAndDestroy() : client.destroy()));
        } else if (!to.write(data)) {
          from.pause();
          to.once("drain", () => from.resume());
        }
      });
      from.on("error", () => to.destroy());
      from.on("close", () => {
        this.#sockets.delete(from);
        to.destroySoon();
      });
    };
    forward(client, server);
    forward(server, client);
  }

  /** The generator of Park and Miller, which gives a number between 0 and 1. */
  #random(): number {
    this.#state = (this.#state * 48271) % 2147483647;
    return this.#state / 2147483647;
  }
}
