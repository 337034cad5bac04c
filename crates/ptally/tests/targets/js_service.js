// A web service that keeps a Buffer from each request, and a client that asks it 100 times.
"use strict";

const http = require("node:http");

const sessions = new Map();

function remember(id) {
  sessions.set(id, Buffer.alloc(1 << 20, id)); // leak
}

function render(id) {
  return Buffer.alloc(64 << 10, id);
}

const server = http.createServer((request, response) => {
  remember(request.url);
  response.end(render(request.url));
});

server.listen("service.sock", async () => {
  for (let id = 0; id < 100; id++) {
    await new Promise((done) => {
      const options = { socketPath: "service.sock", path: `/${id}` };
      http.get(options, (response) => response.resume().on("end", done));
    });
  }
  process.exit(0);
});
