from republisher_job.cli import main

main()
