FROM box
RUN --mount=type=tmpfs,target=/scratch touch /scratch/lost && ls /scratch >/listing
