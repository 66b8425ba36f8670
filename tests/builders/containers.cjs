// Testcontainers for Node builds an image in both of its ways, and runs it.
const { GenericContainer } = require("testcontainers");

async function main() {
  const builder = () => GenericContainer.fromDockerfile("image");
  for (const way of [builder(), builder().withBuildkit()]) {
    const container = await (await way.build()).withCommand(["sleep", "600"]).start();
    process.stdout.write((await container.exec(["cat", "/built"])).stdout);
    await container.stop();
  }
}

main();
