"""What a rank computes in a check for silent corruption. It uses other libraries' private names."""
